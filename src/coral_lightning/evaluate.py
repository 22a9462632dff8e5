"""Score a model on its own test split, or on another dataset."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import given_overrides, run_command, typed
from coral_lightning.cli.options import InferenceOptions
from coral_lightning.configuration.stored import command_line, refuse_unread_keys, with_absolute_paths
from coral_lightning.runs.directory import RESULT_FILES, RunDirectory
from coral_lightning.settings import DatasetSettings, as_list
from coral_lightning.system.outputs import OutputGuard


@dataclass
class EvaluateOptions(InferenceOptions):
    output: str = MISSING
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    split: str = "auto"
    by: Any = None  # a column or a list of them; by default, all with few values
    embed_images: bool = False


def evaluate(config: DictConfig) -> None:
    refuse_unread_keys(config.dataset)
    options: EvaluateOptions = typed(with_absolute_paths(config))
    options.white_level = options.white_level or options.dataset.white_level
    output = RunDirectory(Path(options.output).expanduser().absolute())
    from coral_lightning.inference import evaluation
    from coral_lightning.reporting.gallery import describe_model, worst_errors
    from coral_lightning.reporting.results import publish

    predictor = options.load()
    tables = [*as_list(options.dataset.file), *as_list(predictor.description.provenances[0].dataset.get("file"))]
    targets = [output.path / name for name in RESULT_FILES]
    guard = OutputGuard("evaluate", targets, [*options.models, *tables], options.overwrite)
    by = None if options.by is None else list(map(str, as_list(options.by)))
    result = evaluation.evaluate(predictor, options.dataset, options.split, options.level, by)
    pictures = worst_errors(predictor, result.predictions, result.root) if options.embed_images else []
    metrics = result.metrics | {"model": describe_model(predictor)}
    publish(output, result.predictions, metrics, command_line("evaluate", given_overrides()), pictures, guard.writing)


def main() -> None:
    run_command("evaluate", EvaluateOptions, evaluate)


if __name__ == "__main__":
    main()
