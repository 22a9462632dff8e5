"""Label an image, a folder or a glob."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import output_file, run_command, typed
from coral_lightning.cli.model_options import ModelOptions
from coral_lightning.errors import UserError
from coral_lightning.files import print_csv, write_csv
from coral_lightning.progress import progress_bar, say
from coral_lightning.runs.directory import PREDICTIONS, SPLITS, RunDirectory


@dataclass
class PredictOptions(ModelOptions):
    input: str = MISSING
    output: str | None = None
    probabilities: bool = False
    faces: bool = False
    faces_like: str | None = None
    landmarks: str | None = None


def predict(config: DictConfig) -> None:
    options: PredictOptions = typed(config)
    output = output_file(options.output, ".csv") if options.output else None
    from coral_lightning.inference.inputs import expand

    images = expand(options.input)
    predictor = options.load()
    label_files = {Path(file).resolve() for model in predictor.models if (file := model.card.dataset["file"])}
    if output and (
        output.resolve() in label_files
        or (output.name in (SPLITS, PREDICTIONS) and RunDirectory(output.parent).is_finished)
    ):
        raise UserError(
            f"{output} holds the labels or the results of a run, which would be lost. Choose another output."
        )
    finds_faces = options.faces or bool(options.faces_like)
    framer = predictor.framer(options.faces_like, options.landmarks) if finds_faces else False
    say(f"This model can only output {predictor.scale}.")
    if predictor.models[0].card.dataset["faces"] and not finds_faces:
        say("It expects faces cropped like its training images. For whole photos, add faces=true.")
    if problem := predictor.interval_problem(options.level):
        say(problem)

    columns = predictor.columns(options.probabilities, finds_faces)
    tally: Counter[bool] = Counter()

    def rows() -> Iterator[list[Any]]:
        with progress_bar("Predicting", None, disable=output is None) as progress:
            for row in predictor.stream(images, options.level, options.probabilities, framer):
                tally[bool(row[columns.index("error")])] += 1
                progress.update()
                yield row

    if output:
        write_csv(output, columns, rows())
        say(f"Wrote {tally.total():,} rows to {output}")
    else:
        print_csv(sys.stdout, columns, rows())
    if tally[True]:
        raise UserError(f"{tally[True]:,} images could not be labelled; their rows say why. {tally[False]:,} were.")


def main() -> None:
    run_command("predict", PredictOptions, predict)


if __name__ == "__main__":
    main()
