"""Score several models on the same images, and say whether they differ."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import run_from_shell, typed
from coral_lightning.cli.options import CommandOptions
from coral_lightning.configuration.stored import with_complete_dataset
from coral_lightning.errors import UserError
from coral_lightning.runs.directory import RESULT_FILES
from coral_lightning.settings import DatasetSettings, as_list
from coral_lightning.system.outputs import OutputGuard


@dataclass
class CompareOptions(CommandOptions):
    models: Any = MISSING
    output: str = MISSING
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    split: str = "auto"
    target: str | None = None
    level: float = 0.9
    device: str = "auto"


def compare(config: DictConfig) -> dict[str, Any]:
    """Returns the content of metrics.json."""
    options: CompareOptions = typed(with_complete_dataset(config))
    names, output = list(map(str, as_list(options.models))), Path(options.output).expanduser()
    if len(set(names)) < max(2, len(names)):
        raise UserError("Give two or more different models, as in 'models=[old.onnx,new-run]'.")
    from coral_lightning.inference.comparison import compare_models
    from coral_lightning.inference.loading import load
    from coral_lightning.reporting.model_comparison import CHANGED, write_model_comparison

    targets = [output / name for name in (*RESULT_FILES, CHANGED)]
    guard = OutputGuard("compare", targets, [*names, *as_list(options.dataset.file)], options.overwrite)
    predictors = {name: load(name, options.device, white_level=options.dataset.white_level) for name in names}
    comparison = compare_models(predictors, options.dataset, options.split, options.target, options.level)
    write_model_comparison(output, comparison, guard.writing)
    return comparison.metrics


def main() -> None:
    run_from_shell("compare", CompareOptions, compare)


if __name__ == "__main__":
    main()
