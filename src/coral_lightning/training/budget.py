"""What a time budget can buy: backbones and image sizes, from the cheapest to the most accurate. Imports no torch."""

from typing import NamedTuple

from coral_lightning.system.parallel import usable_cores


class Choice(NamedTuple):
    """It beats the choice before it once the budget pays for `epochs` epochs, and for `images` images in all."""

    backbone: str
    image_size: int
    cost: float  # of a pixel, against that of the ladder's first backbone
    epochs: float
    images: int


LADDER = [
    Choice("convnext_atto", 64, 1, 0, 0),
    Choice("convnext_atto", 96, 1, 0, 900),
    Choice("convnext_atto", 128, 1, 1, 1400),
    Choice("convnext_atto", 160, 1, 4, 2500),
    Choice("convnext_atto", 224, 1, 6, 3000),
    Choice("convnext_tiny", 192, 4, 5, 3000),
]
# A short run on the face sets gains more from steps than from pixels.
FACE_LADDER = [
    Choice("resnet18_lite", 64, 1, 0, 0),
    Choice("resnet18_lite", 80, 1, 0, 4000),
    Choice("resnet18_lite", 96, 1, 0, 6000),
    Choice("convnext_tiny", 96, 5, 1.5, 5000),
    Choice("convnext_tiny", 128, 5, 4, 10_000),
]
# These are first guesses at the rest of the work. The run then times itself, and corrects its length as it goes.
FINISHING_SECONDS = 1.5  # for refitting the biases, computing the metrics, writing the report and exiting
_DECODING_SECONDS = 0.001  # of one core, for each training image
_SCORING_SHARE = 0.35  # of the cost of an epoch


def affordable_images(seconds: float, seconds_per_image: float, images: int) -> float:
    """How many images a run can train on in `seconds`, if it must also decode and score a dataset of `images`."""
    available = seconds - FINISHING_SECONDS - _DECODING_SECONDS * images / usable_cores()
    return max(1.0, available / seconds_per_image - _SCORING_SHARE * images)
