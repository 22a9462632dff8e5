"""Centre faces as the paper does."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import run_from_shell, typed
from coral_lightning.cli.options import CommandOptions
from coral_lightning.errors import UserError


@dataclass
class AlignOptions(CommandOptions):
    input: str = MISSING
    output: str = MISSING
    width: int = 200
    height: int = 240
    eye_distance: float | None = None
    landmarks: str | None = None


def align(config: DictConfig) -> None:
    options: AlignOptions = typed(config)
    if not all(16 <= length <= 4096 for length in (options.width, options.height)) or (options.eye_distance or 0) < 0:
        raise UserError("width and height lie between 16 and 4096 pixels, and eye_distance is positive.")
    from coral_lightning.faces.alignment import ALIGNED, RECORD, align_folder
    from coral_lightning.faces.detector import FaceDetector

    source, target = Path(options.input).expanduser(), Path(options.output).expanduser()
    size = (options.width, options.height)
    detector = FaceDetector(options.landmarks)
    outcomes = align_folder(source, target, detector, size, options.eye_distance, options.overwrite)
    print(", ".join(f"{count:,} {status}" for status, count in outcomes.most_common()) + f". See {target / RECORD}")
    if not outcomes[ALIGNED]:
        raise UserError("No image shows exactly one face.")


def main() -> None:
    run_from_shell("align", AlignOptions, align)


if __name__ == "__main__":
    main()
