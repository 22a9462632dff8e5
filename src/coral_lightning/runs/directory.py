"""The files of a run directory. Imports no torch."""

import csv
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock, Timeout

from coral_lightning.errors import UserError
from coral_lightning.runs.migrations import migrate_config
from coral_lightning.system.files import Writing, as_written, remove_partials, write_frame_as_csv, write_text

if TYPE_CHECKING:
    import pandas as pd

    from coral_lightning.ordinal.predictions import Predictions

BEST, LAST = "best.ckpt", "last.ckpt"
CONFIG, SPLITS, ERROR = "config.yaml", "splits.csv", "error.txt"
PREDICTIONS, REPORT, METRICS = "predictions.csv", "report.html", "metrics.json"
VAL_PREDICTIONS, MODEL_CARD = "val_predictions.csv", "model-card.md"
TABLE = "data.jsonl"  # the rows of a DataFrame
RESULT_FILES = (PREDICTIONS, REPORT, METRICS)
RUN_FILES = (CONFIG, TABLE, ERROR, SPLITS, BEST, LAST, VAL_PREDICTIONS, MODEL_CARD, *RESULT_FILES)


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def best(self) -> Path:
        return self.path / BEST

    @property
    def last(self) -> Path:
        return self.path / LAST

    @property
    def is_finished(self) -> bool:
        return (self.path / METRICS).exists()

    @property
    def has_split(self) -> bool:
        """From then on, config.yaml holds the run's whole plan."""
        return (self.path / SPLITS).exists()

    @property
    def is_taken(self) -> bool:
        """A run that was refused before it trained holds nothing, so its directory may be used again."""
        has_results = any((self.path / name).exists() for name in (SPLITS, BEST, LAST, *RESULT_FILES))
        was_refused = (self.path / CONFIG).exists() and (self.path / ERROR).exists()
        return has_results or (not was_refused and any((self.path / name).exists() for name in RUN_FILES))

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(f"Another run is using {self.path}. Wait for it, or choose another directory.") from error
        try:
            remove_partials(self.path)
            yield
        finally:
            lock.release()

    def start(self, config: dict[str, Any]) -> None:
        self.write_config(config)
        (self.path / ERROR).unlink(missing_ok=True)

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load((self.path / CONFIG).read_text(encoding="utf-8"))
        except (FileNotFoundError, NotADirectoryError, UnicodeDecodeError, yaml.YAMLError):
            config = None
        if not isinstance(config, dict) or not {"dataset", "backbone", "head", "recipe"} <= set(config):
            raise UserError(f"{self.path} is not a run directory: it has no {CONFIG} written by train.")
        return migrate_config(config, self.read_splits) if self.has_split else config

    @contextmanager
    def replaced(self) -> Iterator[None]:
        """Sets the run's files aside. They come back if the new run is refused before it has split its data."""
        aside = self.path / ".replaced"
        aside.mkdir(exist_ok=True)
        for name in reversed(RUN_FILES):  # the metrics first, so that what a kill leaves is not a finished run
            with suppress(FileNotFoundError):
                (self.path / name).replace(aside / name)
        try:
            yield
        finally:
            if not self.has_split and any(aside.iterdir()):
                for name in RUN_FILES:
                    (self.path / name).unlink(missing_ok=True)
                    with suppress(FileNotFoundError):
                        (aside / name).replace(self.path / name)
            shutil.rmtree(aside)

    def write_splits(self, table: "pd.DataFrame") -> None:
        write_frame_as_csv(self.path / SPLITS, table)

    def read_splits(self) -> list[dict[str, str]]:
        with (self.path / SPLITS).open(encoding="utf-8", newline="") as stream:
            return list(csv.DictReader(stream))

    def read_predictions(self, target: str = "") -> "Predictions":
        """The labelled test predictions of one target."""
        import pandas as pd

        from coral_lightning.ordinal.predictions import Predictions, above_columns, column_name
        from coral_lightning.ordinal.scale import Scale

        scores = sections(self.read_metrics()["test"])[target]
        scale, frame = (
            Scale(tuple(scores["ranks"])),
            pd.read_csv(self.path / PREDICTIONS, dtype=str, keep_default_na=False),
        )
        own = ["label", "prediction", "lower", "upper", "expected_error", *above_columns(scale)]
        names = {as_written(column_name(target, name), "label"): name for name in own} | {
            name: name for name in ("path", "unfamiliar")
        }
        frame = frame[[name for name in frame if name in names]].rename(columns=names)
        labels = {as_written(rank, "label"): str(rank) for rank in scale.ranks}
        frame = frame.replace(dict.fromkeys(["label", "prediction", "lower", "upper"], labels))
        groups = {row["path"]: row["group"] for row in self.read_splits()}
        with suppress(ValueError, KeyError):
            frame = frame[frame["label"] != ""]
            found = Predictions.from_frame(frame, scale, frame["path"].map(groups).fillna("").to_numpy(object))
            if abs(abs(found.errors).mean() - scores["mae"]) < 1e-6:
                return found
        raise UserError(f"{self.path / PREDICTIONS} was edited, so it no longer shows the model. Move it away.")

    def write_results(self, predictions: "pd.DataFrame", page: str, metrics: dict[str, Any], writing: Writing) -> None:
        """The metrics go last, because they mark the run as finished."""
        with writing(self.path / PREDICTIONS) as file:
            write_frame_as_csv(file, predictions)
        for name, text in {REPORT: page, METRICS: json.dumps(metrics, indent=2, allow_nan=False) + "\n"}.items():
            with writing(self.path / name) as file:
                write_text(file, text)

    def read_metrics(self) -> dict[str, Any]:
        try:
            metrics = json.loads((self.path / METRICS).read_text(encoding="utf-8"))
        except ValueError as error:
            raise UserError(f"{self.path / METRICS} is damaged. Delete it and resume the run.") from error
        if "thresholds" not in metrics["test"]:
            metrics["test"]["warnings"].append(
                "This run stored no probabilities, so comparisons use its head's own rule."
            )
        return metrics

    def write_error(self, message: str) -> None:
        """The first message stands, since later ones from other processes are its consequences."""
        if not (self.path / ERROR).exists():
            write_text(self.path / ERROR, message + "\n")

    def read_error(self) -> str | None:
        file = self.path / ERROR
        return file.read_text(encoding="utf-8").strip() if file.exists() else None


def sections(scores: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The scores of each target in the part `test` or `val` of metrics.json. A single target has the name ""."""
    return scores.get("targets") or {"": scores}


def find_runs(folder: Path) -> list[RunDirectory]:
    runs = []
    for config in sorted(folder.rglob(CONFIG)):
        with suppress(UserError):  # some other program's config.yaml
            RunDirectory(config.parent).read_config()
            runs.append(RunDirectory(config.parent))
    return runs
