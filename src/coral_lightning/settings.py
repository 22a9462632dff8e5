"""The training configuration, with the value of each key that neither `conf/` nor a stored run sets.

None marks what `training/recipes.py` or `training/plan.py` chooses. docs/configuration.md explains the keys.
"""

import shlex
from dataclasses import dataclass, field
from typing import Any


def as_list(value: Any) -> list[Any]:
    """For keys that take one value or a list of them."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


@dataclass
class AugmentSettings:
    flip: bool = False
    flip_vertical: bool = False
    shift: float = 0.0  # share of the width, either way
    min_scale: float = 1.0  # smallest share of the width that a random zoom keeps
    rotation: float = 0.0  # degrees, either way
    colour: float = 0.0  # largest relative change of brightness, contrast and saturation
    erase: float = 0.0  # chance of blanking one rectangle


@dataclass
class DatasetSettings:
    name: str | None = None  # which reader in data/read
    root: str | None = None
    splits: str | None = None
    paper_ages: bool = False

    pattern: str | None = None  # reads {label}, {group} and {split} from each path
    ignore: Any = None  # globs of files and folders to leave out
    exclude: Any = None  # labels to leave out
    groups: str = "auto"

    file: Any = None  # one table, or a list with one for each split
    sheet: str | None = None
    path_column: Any = "path"
    label_column: Any = "label"
    group_column: Any = "auto"
    split_column: Any = "auto"

    ranks: list[Any] | None = None
    step: float | None = None  # makes ranks from a continuous score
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


# The keys that only some built-in readers read, and those readers.
FACE_SET_NAMES = ("utkface", "morph2", "afad", "cacd")
READERS_OF_KEY = {
    **dict.fromkeys(["file", "sheet", "path_column", "label_column", "group_column", "split_column"], ("table",)),
    **dict.fromkeys(["splits", "paper_ages"], FACE_SET_NAMES),
    "pattern": ("folder", "table"),
    "count": ("synthetic",),
}


@dataclass
class BackboneSettings:
    name: str | None = None
    pretrained: Any = True
    normalize: bool = True
    zero_init_residual: bool = True
    image_size: int | None = 120
    stages: int | None = None  # keep only the first ones
    frozen: int | None = None  # pretrained stages that are not trained
    frozen_depthwise: bool | None = None  # nor are the pretrained filters that each see one channel
    lr: float | None = None  # at batch 256, from pretrained weights
    head_lr_factor: float | None = None
    scratch_lr: float | None = 2e-3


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
    replans: Any = None  # a time budget's record: at each [step, end] the rate stopped falling towards that end
    average: float | None = None  # decay of the moving average of the weights; 0 for none
    epochs: int | None = 10  # when trainer.max_epochs is not set
    min_steps: int | None = 300


@dataclass
class TrainSettings:
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    head: HeadSettings = field(default_factory=HeadSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    trainer: dict[str, Any] = field(default_factory=dict)
    logger: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    plugins: list[str] = field(default_factory=list)

    recipe: str = "default"
    command: str = ""  # filled in when a run starts
    seed: int = 0
    resume: str | None = None
    init: str | None = None
    overwrite: bool = False
    time_budget: float | None = None
    image_size: int | None = 120
    batch_size: int | None = None
    fill_last_batch: bool = True
    augment: Any = True  # or false, or "light"
    acceleration: str = "auto"
    seconds_between_saves: float | None = None

    task_weights: Any = "uniform"
    class_weights: Any = "uniform"
    cost: str = "absolute"
    decoding: str = "head"
    embed_images: bool = False

    def is_given(self, *keys: str) -> bool:
        """Whether the command names one of these keys itself."""
        return any(part.partition("=")[0].lstrip("+") in keys for part in shlex.split(self.command))
