"""Starting the work of `label`: on a folder, with a process that learns beside it, or on a list of doubted labels."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from coral_lightning.configuration.stored import dataset_keys_of
from coral_lightning.data.read.columns import indices_of
from coral_lightning.data.read.labels import scale_from_labels, scale_from_ranks
from coral_lightning.data.read.listing import glob_test, walk_images
from coral_lightning.data.read.names import split_named
from coral_lightning.data.read.source import ATTRIBUTE, group_key, with_path_fields
from coral_lightning.data.read.table_dataset import read_table
from coral_lightning.data.read.tables import parse_number
from coral_lightning.errors import UserError, listing, paste
from coral_lightning.ordinal.scale import Scale
from coral_lightning.runs.directory import find_runs
from coral_lightning.settings import DatasetSettings, TrainSettings, as_list
from coral_lightning.system.digests import digest
from coral_lightning.system.files import as_written
from coral_lightning.system.folders import state_folder
from coral_lightning.web.labelling.table import Entry, LabelTable
from coral_lightning.web.labelling.work import Doubt, Labelling

MOST_RANKS, _MOST_IMAGES = 32, 200_000
_KEYS_FOR_TRAINING = ("pattern", "regex", "groups", "group_column", "white_level", "label_column")


@contextmanager
def open_labelling(source: Path, output: Path, ranks: list[Any] | None, settings: TrainSettings) -> Iterator[Labelling]:
    """Only one command at a time may write a table."""
    if not source.exists():
        raise UserError(f"There is no {source}. Give input= a folder of images, or the suspects.csv of a report.")
    if output.exists() and output.samefile(source):
        raise UserError(f"{output} is the input. Give output= your table of labels, or a new file.")
    (locks := state_folder() / "locks").mkdir(parents=True, exist_ok=True)
    lock, ranks = (
        FileLock(locks / f"{digest(os.fsencode(output.resolve())) % 2**64:x}", timeout=0),
        ranks or settings.dataset.ranks,
    )
    try:
        lock.acquire()
    except Timeout as error:
        raise UserError(f"Another label command is writing {output}. Use its page, or stop it first.") from error
    try:
        if source.is_dir():
            with _on_folder(source, output, ranks, settings) as work:
                yield work
        else:
            yield _on_doubts(source, output, ranks, settings.dataset)
    finally:
        lock.release()


@contextmanager
def _on_folder(root: Path, output: Path, ranks: list[Any] | None, settings: TrainSettings) -> Iterator[Labelling]:
    if not ranks:
        raise UserError("Give the grades, lowest first, as in 'ranks=[none,mild,severe]'.")
    keys, is_ignored = settings.dataset, glob_test(as_list(settings.dataset.ignore))
    scale, paths = _checked(scale_from_ranks(ranks)), [path for path in walk_images(root) if not is_ignored(path)]
    if not 0 < len(paths) <= _MOST_IMAGES:
        raise UserError(f"There are {len(paths):,} images under {root}. label takes from 1 to {_MOST_IMAGES:,}.")
    if odd := [path for path in paths if "\\" in as_written(path)]:
        raise UserError(f"A table cannot name these files, so rename them:\n{listing(list(map(as_written, odd)), 5)}")
    table = LabelTable(output, root, str(keys.label_column))
    if keys.split_column is not None and (name := table.other_split_column()):
        raise UserError(
            f"In {output}, the column {name!r} gives the split. Call it split, with the values train, val and test."
        )
    rows = _rows_for_learning(paths, table, keys)
    work = Labelling(root, rows["path"].tolist(), scale, table, None, _train_command(table, scale, keys))
    command = [sys.executable, "-P", "-m", "coral_lightning.web.labelling.learner"]
    environment = {"HF_HUB_VERBOSITY": "error", "GOMP_SPINCOUNT": "5000", **os.environ}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, process_group=0
    ) as learner:
        changed = threading.Event()
        work.on_change = changed.set
        threading.Thread(
            target=_send, args=(learner, [sys.path, (root, rows, scale, settings)], work, changed), daemon=True
        ).start()
        receiver = threading.Thread(target=_receive, args=(learner, work), daemon=True)
        receiver.start()
        try:
            yield work
        finally:
            learner.kill()
            changed.set()
            receiver.join(5)


def _rows_for_learning(paths: list[str], table: LabelTable, keys: DatasetSettings) -> pd.DataFrame:
    """Each image's `path`, `group` and `split`, with the user's own columns."""
    columns = pd.DataFrame(list(map(table.other_cells, paths)), dtype=object).fillna("")
    is_named = keys.group_column not in ("auto", None)
    found = indices_of(list(columns), str(keys.group_column) if is_named else "group") if keys.group_column else []
    groups = columns.iloc[:, found[0]] if found else pd.Series("", columns.index, dtype=object)
    if is_named and (groups == "").any():
        raise UserError(
            f"dataset.group_column={keys.group_column} must name a column of {table.file} that is filled in for every "
            f"image, but {paths[(groups == '').argmax()]} has no such cell."
        )
    rows = with_path_fields(columns.assign(path=pd.Series(paths, dtype=object), group=groups), keys, [])
    splits = [split_named(table.get(path).split) for path in rows["path"]]
    return rows.assign(group=rows["group"].map(group_key), split=splits).drop(columns="label", errors="ignore")


def _send(learner: Any, first: list[Any], work: Labelling, changed: threading.Event) -> None:
    with suppress(OSError, ValueError):  # the process has ended
        for message in first:
            pickle.dump(message, learner.stdin)
        while learner.poll() is None:
            changed.clear()
            pickle.dump(work.labels(), learner.stdin)
            learner.stdin.flush()
            changed.wait()


def _receive(learner: Any, work: Labelling) -> None:
    with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        while True:
            news = pickle.load(learner.stdout)
            with suppress(UserError):  # the page shows what is wrong with the table
                work.learn(**news)
    if not work.learned.status.startswith("There are no suggestions"):
        work.learn(status="There are no new suggestions, because the model has stopped. See the terminal.")


def _on_doubts(file: Path, output: Path, ranks: list[Any] | None, keys: DatasetSettings) -> Labelling:
    """The runs that a report is about say where the images are, and what the scale is."""
    runs = find_runs(file.parents[1]) if file.parent.name == "report" else []
    known = dataset_keys_of(runs[0]) if runs else {}
    root = Path(keys.root or known.get("root") or output.parent)
    rows = read_table(DatasetSettings("table", str(root), file=str(file)), labelled=False).table
    rows = rows.rename(columns=lambda name: name.removeprefix(ATTRIBUTE))
    if not {"label", "prediction"} <= set(rows):
        raise UserError(
            f"{file} has no columns label and prediction. Give input= a folder, or the suspects.csv of a report."
        )
    if known.get("case_column") or keys.case_column is not None:
        raise UserError(f"{file} is about cases, and this page shows single images. Correct those in your table.")
    column, target = str(keys.label_column), ""
    if "target" in rows and rows["target"].any():
        if column not in set(rows["target"]):
            raise UserError(
                f"{file} is about several targets. Choose one with dataset.label_column: "
                f"{', '.join(rows['target'].unique())}."
            )
        rows, target = rows[rows["target"] == column], column
    rows = rows.drop_duplicates("path")
    if not (root / rows["path"].iloc[0]).exists():
        raise UserError(f"{rows['path'].iloc[0]} is not under {root}. Set dataset.root to the folder of the images.")
    given = ranks or DatasetSettings(ranks=known.get("ranks")).ranks_of(target)
    scale = _checked(
        scale_from_ranks(given) if given else scale_from_labels(rows.assign(label=rows["label"].str.removeprefix("'")))
    )
    table = LabelTable(output, root, column)
    if not len(table):  # a new table holds every image, so that train can read it
        groups = {row["path"]: row["group"] for row in runs[0].read_splits()} if runs else {}
        has_subjects = any(group and not group.startswith("copies-") for group in groups.values())
        for path, label in zip(rows["path"], rows["label"], strict=True):
            group = {"group": groups.get(as_written(path)) or f"alone-{len(table)}"}
            table.put(path, Entry(label), group if has_subjects else None)
        table.save()
    chances = map(parse_number, rows.get("p_label", [""] * len(rows)))
    doubts = dict(zip(rows["path"], map(Doubt, rows["prediction"], chances), strict=True))
    if not (doubts := {path: doubt for path, doubt in doubts.items() if path in table}):
        raise UserError(
            f"{output} lists none of the images in {file}. Give output= the table that you trained on, or a new file."
        )
    work = Labelling(root, list(doubts), scale, table, doubts, _train_command(table, scale, keys))
    work.learn(status="", **{"white_level": keys.white_level} if keys.white_level else {})
    return work


def _checked(scale: Scale) -> Scale:
    if len(scale) > MOST_RANKS:
        raise UserError(
            f"Each grade needs a key, so label takes at most {MOST_RANKS} grades, and there are {len(scale)}."
        )
    return scale


def _train_command(table: LabelTable, scale: Scale, keys: DatasetSettings) -> str:
    given = {name: getattr(keys, name) for name in _KEYS_FOR_TRAINING}
    given = {name: value for name, value in given.items() if value != getattr(DatasetSettings, name)}
    given = {"file": os.path.relpath(table.file), "ranks": list(scale.ranks)} | given
    given |= {} if table.base == table.file.parent else {"root": os.path.relpath(table.base)}
    return " ".join(
        ["coral-lightning train dataset=table", *(paste(f"dataset.{name}", value) for name, value in given.items())]
    )
