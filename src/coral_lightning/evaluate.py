"""Score a model on its own test split, or on another dataset."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import command_line, run_command, typed
from coral_lightning.cli.model_options import ModelOptions
from coral_lightning.cli.run_config import with_absolute_paths
from coral_lightning.errors import UserError
from coral_lightning.runs.directory import CONFIG, RunDirectory
from coral_lightning.settings import DatasetSettings


@dataclass
class EvaluateOptions(ModelOptions):
    output: str = MISSING
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    split: str = "auto"
    by: Any = None  # a column or a list of them; by default, all with few values
    embed_images: bool = False


def evaluate(config: DictConfig) -> None:
    options: EvaluateOptions = typed(with_absolute_paths(config))
    output = RunDirectory(Path(options.output).expanduser().absolute())
    if (output.path / CONFIG).exists():
        raise UserError(f"{output.path} is a run directory, whose results would be lost. Choose another output.")
    from coral_lightning.inference import evaluation
    from coral_lightning.reporting.results import publish

    predictor = options.load()
    by = [options.by] if isinstance(options.by, str | int) else options.by
    root, predictions, metrics = evaluation.evaluate(
        predictor, options.dataset, options.split, options.level, None if by is None else list(map(str, by))
    )
    publish(
        output,
        predictor,
        predictions,
        metrics,
        command_line("evaluate"),
        root if options.embed_images else None,
    )


def main() -> None:
    run_command("evaluate", EvaluateOptions, evaluate)


if __name__ == "__main__":
    main()
