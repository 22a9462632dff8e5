"""Adapt a model to a new site's images, or give it an operating point."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import output_file, run_from_shell, typed
from coral_lightning.cli.options import CommandOptions
from coral_lightning.configuration.stored import with_complete_dataset
from coral_lightning.errors import require_extra
from coral_lightning.settings import DatasetSettings, as_list
from coral_lightning.system.outputs import OutputGuard


@dataclass
class CalibrateOptions(CommandOptions):
    model: str = MISSING
    output: str = MISSING
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    split: str = "all"
    at_least: Any = None
    sensitivity: float | None = None
    specificity: float | None = None
    target: str | None = None
    level: float | None = None  # by default that of an ONNX file, or else 0.9
    device: str = "auto"


def calibrate(config: DictConfig) -> dict[str, Any]:
    """Returns the scores `before` and `after`, and those of the `decision`.

    Named targets have theirs under `targets`.
    """
    options: CalibrateOptions = typed(with_complete_dataset(config))
    is_onnx, source = Path(options.model).suffix.lower() == ".onnx", Path(options.model).expanduser()
    output = output_file(options.output, ".onnx" if is_onnx else ".ckpt")
    require_extra("export", *["onnx"] * is_onnx)
    guard = OutputGuard("calibrate", [output], [source, *as_list(options.dataset.file)], options.overwrite)
    from coral_lightning.inference.loading import load
    from coral_lightning.inference.predictor import Predictor
    from coral_lightning.model.calibration.intervals import DEFAULT_LEVEL
    from coral_lightning.reporting.terminal import calibration_summary
    from coral_lightning.shipping.recalibration import Promise, recalibrate, save

    backend = load(source, options.device).backend
    predictor = Predictor(backend, getattr(backend, "intervals", None) or "overall", options.dataset.white_level)
    level = options.level or getattr(backend, "level", None) or DEFAULT_LEVEL
    promise = Promise(options.at_least, options.sensitivity, options.specificity, options.target)
    result = recalibrate(predictor, options.dataset, options.split, promise, level)
    with guard.writing(output) as file:
        save(predictor, result, file, level)
    print(calibration_summary(result.results, level), *result.notes, f"Wrote {output}", sep="\n")
    return next(iter(result.results.values())) | ({} if "" in result.results else {"targets": result.results})


def main() -> None:
    run_from_shell("calibrate", CalibrateOptions, calibrate)


if __name__ == "__main__":
    main()
