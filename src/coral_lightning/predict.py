"""Label an image, a folder, a glob, or the images that a table lists."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import output_file, run_from_shell, typed
from coral_lightning.cli.options import InferenceOptions
from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings, as_list
from coral_lightning.system.files import print_csv, write_csv
from coral_lightning.system.outputs import OutputGuard
from coral_lightning.system.progress import progress_bar, say


@dataclass
class TableKeys:
    """How to read `input`, if it is a table."""

    root: str | None = None
    sheet: Any = None
    path_column: Any = "path"
    case_column: Any = None
    box_columns: list[Any] | None = None


@dataclass
class PredictOptions(InferenceOptions):
    input: str = MISSING
    output: str | None = None
    dataset: TableKeys = field(default_factory=TableKeys)
    probabilities: bool = False
    heatmaps: str | None = None
    faces: bool = False
    faces_like: str | None = None
    landmarks: str | None = None


def predict(config: DictConfig) -> None:
    options: PredictOptions = typed(config)
    output = output_file(options.output, ".csv") if options.output else None
    from coral_lightning.inference.inputs import expand, is_table
    from coral_lightning.inference.rows import Layout
    from coral_lightning.ordinal.scale import describe_scales

    if not is_table(Path(options.input).expanduser()):
        if options.dataset.case_column is not None or options.dataset.box_columns:
            raise UserError("dataset.case_column and dataset.box_columns name columns, so input must be a table.")
        expand(options.input)  # refuses a wrong path before the model is loaded
    predictor = options.load()
    inputs = predictor.inputs(options.input, DatasetSettings(**vars(options.dataset)))
    datasets = [provenance.dataset for provenance in predictor.description.provenances]
    if output:
        label_files = [file for dataset in datasets for file in as_list(dataset.get("file"))]
        guard = OutputGuard("predict", [output], [options.input, *options.models, *label_files], options.overwrite)
    write_heatmaps = None
    if options.heatmaps:
        from coral_lightning.inference.heatmaps import HeatmapWriter

        write_heatmaps = HeatmapWriter(predictor, Path(options.heatmaps), Path(options.input), options.overwrite)
    finds_faces = options.faces or bool(options.faces_like)
    framer = predictor.framer(options.faces_like, options.landmarks) if finds_faces else False
    say(f"This model can only output {describe_scales(predictor.scales)}.")
    if datasets[0].get("faces") and not finds_faces:
        say("It expects faces cropped like its training images. For whole photos, add faces=true.")
    for problem in predictor.problems(options.level, inputs):
        say(problem)

    layout = Layout(predictor.description, inputs, options.probabilities, finds_faces)
    tally: Counter[str] = Counter()

    def rows() -> Iterator[list[Any]]:
        with progress_bar("Predicting", None, disable=output is None) as progress:
            for batch in predictor.batches(inputs, options.level, framer):
                if write_heatmaps and batch.images:
                    write_heatmaps(batch.images)
                for row in layout.rows(batch):
                    tally["failed" if row["error"] else "unfamiliar" if row["unfamiliar"] else "ordinary"] += 1
                    progress.update()
                    yield row

    if output:
        with guard.writing(output) as file:
            write_csv(file, layout.columns, rows())
        say(f"Wrote {tally.total():,} rows to {output}")
    else:
        print_csv(sys.stdout, layout.columns, rows())
    if tally["unfamiliar"]:
        say(f"{tally['unfamiliar']:,} images are unlike the training images; their intervals span the whole scale.")
    if failed := tally["failed"]:
        raise UserError(
            f"{failed:,} images could not be labelled; their rows say why. {tally.total() - failed:,} were."
        )


def main() -> None:
    run_from_shell("predict", PredictOptions, predict)


if __name__ == "__main__":
    main()
