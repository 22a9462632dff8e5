"""Training from Python."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coral_lightning.configuration.overrides import CONFIG_ERRORS, compose_training, data_overrides, explain_config
from coral_lightning.errors import UserError, explain
from coral_lightning.runs.directory import PREDICTIONS, RunDirectory
from coral_lightning.settings import TrainSettings
from coral_lightning.training.launch import launch

if TYPE_CHECKING:
    import pandas as pd
    from pytorch_lightning import Callback

    from coral_lightning.inference.predictor import Predictor


@dataclass(frozen=True)
class Run:
    """A finished run, read from its directory.

    Args:
        path: The run directory.

    Attributes:
        metrics: The content of metrics.json. `metrics["test"]` holds the scores, and `metrics["test"]["ci"]` their
            confidence intervals.
        predictions: A DataFrame with a row for each test image, as in predictions.csv.
        predictor: The trained model, ready to label new images.

    Example:
        >>> from coral_lightning import Run, fit
        >>> run = fit("experiment=smoke")  # doctest: +ELLIPSIS
        <BLANKLINE>
        Test, 60 images ...
        >>> len(Run(run.path).predictions), run.metrics["test"]["n"]
        (60, 60)
    """

    path: Path

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return RunDirectory(Path(self.path)).read_metrics()

    @cached_property
    def predictions(self) -> "pd.DataFrame":
        """The test split, as in predictions.csv."""
        import pandas as pd

        return pd.read_csv(Path(self.path) / PREDICTIONS, keep_default_na=False, na_values=[""], dtype={"path": str})

    @cached_property
    def predictor(self) -> "Predictor":
        from coral_lightning.inference.loading import load

        return load(self.path)


def fit(
    *overrides: str,
    data: "str | os.PathLike[str] | pd.DataFrame | None" = None,
    output: str | os.PathLike[str] | None = None,
    callbacks: "Sequence[Callback]" = (),
) -> Run:
    """Train a model, calibrate it and score it on a test split, as `coral-lightning train` does.

    For a folder with one subfolder for each grade, this is all that it takes:

        run = fit("dataset.ranks=[none,mild,severe]", data="photos")
        run.predictor.predict("new-photos")

    Args:
        *overrides: Keys, each written as "key=value". The most used ones are:
            "dataset.ranks=[low,mid,high]" gives the order of labels that are words;
            "dataset.group_column=patient" keeps each patient in one split;
            "experiment=fast" or "experiment=accurate" chooses another recipe;
            "time_budget=120" finishes in about that many seconds;
            "init=RUN" starts from a trained model, and "resume=RUN" continues a stopped run;
            "image_size=224", "trainer.max_epochs=10" and "seed=1" do what they say.
        data: A folder with one subfolder for each label, the file of a table, or a DataFrame. A table has the columns
            `path` and `label`, and may have `group` and `split`. Leave it out if the overrides name a dataset.
        output: The run directory. By default it is a new folder under `outputs`.
        callbacks: Lightning callbacks to add, such as `EarlyStopping("val_mae")`.

    Returns:
        A `Run`, which has the `metrics`, the test `predictions` and a `predictor`. Its directory, `run.path`, also
        holds the model as best.ckpt and the results as report.html.

    Raises:
        UserError: If a key or the data is wrong. The message names the cause and the remedy.

    Example:
        >>> from coral_lightning import fit
        >>> run = fit("experiment=smoke")  # doctest: +ELLIPSIS
        <BLANKLINE>
        Test, 60 images ...
        >>> run.metrics["test"]["mae"] < run.metrics["test"]["baseline_mae"]
        True
    """
    started = time.time()
    config, quoted = compose_training(data_overrides(data, overrides))
    given = dict(override.partition("=")[::2] for override in quoted)
    folder = output or given.get("hydra.run.dir", "").strip("'") or f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S-%f}"
    frame = None if isinstance(data, str | os.PathLike) else data
    try:
        task = [override for override in quoted if not override.startswith("hydra.")]
        return Run(launch(config, task, Path(folder).expanduser().absolute(), True, callbacks, frame, started).path)
    except CONFIG_ERRORS as error:
        raise UserError(explain_config(error, "train", TrainSettings)) from None
    except OSError as error:
        raise UserError(explain(error)) from error
