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
    """A finished run, read from its directory."""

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
        from coral_lightning.inference.predictor import load

        return load(self.path)


def fit(
    *overrides: str,
    data: "str | os.PathLike[str] | pd.DataFrame | None" = None,
    output: str | os.PathLike[str] | None = None,
    callbacks: "Sequence[Callback]" = (),
) -> Run:
    """Train as `coral-lightning train` would with these overrides. Mistakes raise `UserError`.

    `data` is a folder, a table's file, or a DataFrame with the columns `path` and `label`.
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
