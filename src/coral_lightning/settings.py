"""The types of the training configuration. `conf/` holds the values; docs/configuration.md explains them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class AugmentSettings:
    flip: bool = False
    flip_vertical: bool = False
    shift: float = 0.0  # share of the side, either way
    min_scale: float = 1.0  # smallest share of the side that a random zoom keeps
    rotation: float = 0.0  # degrees, either way
    colour: float = 0.0  # largest relative change of brightness, contrast and saturation
    erase: float = 0.0  # chance of blanking one rectangle


@dataclass
class DatasetSettings:
    name: str | None = None  # which reader in data/sources
    root: str | None = None
    splits: str | None = None
    paper_ages: bool = False

    file: str | None = None
    sheet: str | None = None
    path_column: Any = "path"
    label_column: Any = "label"
    group_column: Any = "auto"
    split_column: Any = "auto"

    ranks: list[Any] | None = None
    skip_bad: bool = False
    count: int = 1500  # synthetic images to draw

    test_share: float = 0.2
    val_share: float = 0.1
    folds: int = 5
    fold: int | None = None

    margin: bool = False  # store images 16/15 of `image_size` and crop them
    window: list[float] | None = None  # central share of the width and height to keep
    white_level: float | None = None
    faces: bool = False
    framing: Any = None
    augment: AugmentSettings = field(default_factory=AugmentSettings)


@dataclass
class BackboneSettings:
    name: str | None = None
    pretrained: Any = True
    normalize: bool = True
    zero_init_residual: bool = True
    image_size: int = 120
    lr: float = 1e-3  # at batch 256, from pretrained weights
    scratch_lr: float = 2e-3


@dataclass
class HeadSettings:
    name: str = "coral"
    ordered: bool = True  # CORAL only
    start_from_labels: bool = True
    refit: bool = True


@dataclass
class OptimizerSettings:
    lr: float | None = None
    weight_decay: float = 0.05
    bias_lr_factor: float = 10.0
    schedule: str = "linear"
    warmup: float = 0.15
    average: float | None = None  # decay of the moving average of the weights
    epochs: int = 10  # when trainer.max_epochs is not set
    min_steps: int = 300


@dataclass
class TrainSettings:
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    head: HeadSettings = field(default_factory=HeadSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    trainer: dict[str, Any] = field(default_factory=dict)
    logger: dict[str, Any] = field(default_factory=dict)

    recipe: str = "default"
    command: str = ""  # filled in when a run starts
    seed: int = 0
    resume: str | None = None
    image_size: int = 120
    batch_size: int | None = None
    fill_last_batch: bool = True
    augment: bool = True
    acceleration: str = "auto"

    task_weights: Any = "uniform"
    class_weights: Any = "uniform"
    cost: str = "absolute"
    decoding: str = "head"
    embed_images: bool = False
