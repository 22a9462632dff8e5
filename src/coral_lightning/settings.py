"""The keys of `train`, with their types and defaults. docs/configuration.md explains each one.

None marks a key that the user has left open, and that `training/plan.py` decides. Any other value counts as given,
whether it came from the command line, a YAML file or Python.
"""

from dataclasses import dataclass, field
from typing import Any


def as_list(value: Any) -> list[Any]:
    """The values of a key that takes either one value or a list of them."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class AugmentSettings:
    """How training images are varied."""

    flip: Any = False  # true, false, or "auto" to mirror if the images show that their labels allow it
    flip_vertical: Any = False
    shift: float = 0.0  # share of the width, either way
    min_scale: float = 1.0  # smallest share of the width that a random zoom keeps
    rotation: float = 0.0  # degrees, either way
    colour: float = 0.0  # largest relative change of brightness, contrast and saturation
    erase: float = 0.0  # chance of blanking one rectangle
    tint: float = 0.0  # largest relative change of each colour
    blur: float = 0.0  # chance of blurring by up to about a pixel
    noise: float = 0.0  # largest standard deviation of added noise, as a share of white


@dataclass(frozen=True)
class DatasetSettings:
    """Where the images are, how to read their labels, and how to split them."""

    name: str | None = None  # of the reader
    root: str | None = None
    splits: str | None = None
    paper_ages: bool = False

    pattern: str | None = None  # reads {label}, {group} and {split} from each path
    regex: str | None = None  # does the same with named groups
    ignore: Any = None  # globs of files and folders to leave out
    exclude: Any = None  # labels to leave out
    groups: str = "auto"

    file: Any = None  # one table, or a list with one for each split
    sheet: Any = None  # one sheet of a workbook, or a list with one for each split
    path_column: Any = "path"
    label_column: Any = "label"
    group_column: Any = "auto"
    split_column: Any = "auto"

    box_columns: list[Any] | None = None  # left, top, right and bottom, in pixels
    case_column: Any = None  # images with one value share one grade
    combine: str = "mean"  # how the images of a case are joined

    targets: list[Any] | None = None  # several label columns
    raters: list[Any] | None = None  # a column for each rater
    rater_column: Any = None  # or a row for each rating
    consensus: str = "median"
    ranks: Any = None  # a list, in which an inner list merges labels; or such a list for each target, by name
    step: float | None = None  # makes ranks from a continuous score
    skip_bad: bool = False
    count: int = 1500  # synthetic images to draw

    resplit: bool = False
    test_share: float = 0.2
    val_share: float | None = None
    folds: int = 5
    fold: int | None = None

    margin: bool = False  # store images 16/15 as large as `image_size`, and crop them
    window: list[float] | None = None  # central share of the width and height to keep
    white_level: float | None = None
    faces: bool = False
    framing: Any = None
    augment: AugmentSettings = field(default_factory=AugmentSettings)

    def ranks_of(self, target: str) -> list[Any] | None:
        """The ranks that the user gave for one target, if any."""
        if not isinstance(self.ranks, dict):
            return as_list(self.ranks) or None
        return {str(name).casefold(): as_list(ranks) for name, ranks in self.ranks.items()}.get(target.casefold())


LARGEST_CASE, MOST_TRAINED_OF_A_CASE = 2000, 32  # images; each epoch draws its own from a larger case
CONTAINER_SUFFIXES = (".parquet", ".pq", ".npz")  # tables that may hold their images
MIRRORS = ("flip", "flip_vertical")  # the keys under dataset.augment
FACE_SET_NAMES = ("utkface", "morph2", "afad", "cacd")
# The keys that only some built-in readers use, and those readers.
READERS_OF_KEY = {
    **dict.fromkeys(["file", "sheet", "path_column", "label_column", "group_column", "split_column"], ("table",)),
    **dict.fromkeys(["box_columns", "case_column", "targets", "raters", "rater_column"], ("table",)),
    **dict.fromkeys(["splits", "paper_ages"], FACE_SET_NAMES),
    **dict.fromkeys(["pattern", "regex"], ("folder", "table")),
    "count": ("synthetic",),
}


@dataclass(frozen=True)
class BackboneSettings:
    """The network that turns pixels into features, and how it is best trained."""

    name: str | None = None
    follows_recipe: bool = False  # whether the experiment's usual backbone fills in the keys that are left open
    pretrained: Any = None
    normalize: bool | None = None
    zero_init_residual: bool = True
    image_size: Any = None
    detailed_size: Any = None  # takes the place of `image_size` if the images show that fine detail matters
    keeps_shape: bool | None = None  # whether those two become oblongs of the same area for oblong images
    stages: int | None = None  # keep only the first ones
    frozen: int | None = None  # pretrained stages that are not trained
    frozen_depthwise: bool | None = None  # whether the filters that each see one channel stay as pretrained
    lr: float | None = None  # learning rate at batch 256, from pretrained weights
    head_lr_factor: float | None = None
    epochs: int | None = None  # from pretrained weights
    scratch_lr: float | None = 2e-3


@dataclass(frozen=True)
class HeadSettings:
    """The layer that turns features into a distribution over the ranks."""

    name: str | None = None
    ordered: bool | None = None  # for CORAL only
    start_from_labels: bool = True
    refit: bool = True
    closed_form: bool = False  # fit it to the frozen backbone's features, with no training loop


@dataclass(frozen=True)
class OptimizerSettings:
    """The learning rate, its schedule, and the length of training."""

    lr: float | None = None
    weight_decay: float = 0.05
    bias_lr_factor: float = 10.0
    schedule: str = "linear"
    warmup: float = 0.15
    replans: Any = None  # each [step, end] at which a time budget stopped lowering the learning rate towards that end
    average: float | None = None  # decay of the moving average of the weights; 0 for none
    epochs: int | None = None  # used when trainer.max_epochs is not set
    min_steps: int | None = None


@dataclass(frozen=True)
class RecipeDefaults:
    """What an experiment uses where nothing else decides. A key, a parent model or a time budget takes precedence."""

    backbone: str | None = None  # a file in conf/backbone
    image_size: Any = None
    batch_size: int | None = None
    epochs: int | None = None
    min_steps: int | None = None
    synthetic_images: int = 1500
    paper_ages: bool = False


@dataclass(frozen=True)
class TrainSettings:
    """All the keys of one run."""

    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    head: HeadSettings = field(default_factory=HeadSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    trainer: dict[str, Any] = field(default_factory=dict)
    logger: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    plugins: list[str] = field(default_factory=list)

    recipe: str = "default"
    unless_given: RecipeDefaults = field(default_factory=RecipeDefaults)
    command: str = ""  # as the user typed it, for the report
    seed: int = 0
    resume: str | None = None
    init: str | None = None
    overwrite: bool = False
    time_budget: float | None = None
    estimated_steps: int | None = None  # a time budget's first guess, which stands until the run has timed itself
    reasons: dict[str, str] = field(default_factory=dict)  # for each key that a survey of the images decided, why
    image_size: Any = None  # one number for a square, or [height, width]
    batch_size: int | None = None
    fill_last_batch: bool = True
    augment: Any = None  # true, false or "light"
    acceleration: str = "auto"
    seconds_between_saves: float | None = None

    train_on: str = "ratings"  # with several raters: all their ratings, or only the "consensus"
    task_weights: Any = "uniform"
    class_weights: Any = "uniform"
    cost: str = "absolute"
    decoding: str = "head"
    embed_images: bool = False
