"""Score a model on its own test split, or on another dataset."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import given_overrides, run_from_shell, typed
from coral_lightning.cli.options import InferenceOptions
from coral_lightning.configuration.stored import command_line, with_complete_dataset
from coral_lightning.errors import UserError
from coral_lightning.runs.directory import RESULT_FILES, RunDirectory, sections
from coral_lightning.settings import DatasetSettings, as_list
from coral_lightning.system.outputs import OutputGuard


@dataclass
class EvaluateOptions(InferenceOptions):
    output: str = MISSING
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    split: str = "auto"
    by: Any = None  # a column or a list of them; by default, all with few values
    prevalence: float | None = None
    stress: bool = False
    embed_images: bool = False


def evaluate(config: DictConfig) -> dict[str, Any]:
    """Returns the content of metrics.json."""
    options: EvaluateOptions = typed(with_complete_dataset(config))
    options.white_level = options.white_level or options.dataset.white_level
    output = RunDirectory(Path(options.output).expanduser().absolute())
    from coral_lightning.inference.evaluation import evaluate_on, has_whole_photos
    from coral_lightning.inference.stress import stress_test
    from coral_lightning.reporting.gallery import describe_model, worst_errors
    from coral_lightning.reporting.results import publish

    if options.stress and has_whole_photos(options.dataset):
        raise UserError("stress=true takes faces that are cut out already. Run align first.")
    predictor = options.load()
    tables = [*as_list(options.dataset.file), *as_list(predictor.description.provenances[0].dataset.get("file"))]
    targets = [output.path / name for name in RESULT_FILES]
    guard = OutputGuard("evaluate", targets, [*options.models, *tables], options.overwrite)
    by = None if options.by is None else list(map(str, as_list(options.by)))
    result = evaluate_on(predictor, options.dataset, options.split, options.level, by, options.prevalence)
    test, root = result.metrics["test"], result.dataset.images.root
    for name, rows in stress_test(predictor, result.dataset, options.level).items() if options.stress else ():
        sections(test)[name]["stress"] = rows
        test.setdefault("stress", rows)
    pictures = worst_errors(predictor, result.predictions[0], root) if options.embed_images else []
    metrics = result.metrics | {"model": describe_model(predictor)}
    publish(output, result.predictions, metrics, command_line("evaluate", given_overrides()), pictures, guard.writing)
    return metrics


def main() -> None:
    run_from_shell("evaluate", EvaluateOptions, evaluate)


if __name__ == "__main__":
    main()
