"""The process that learns beside the page. It finds the subjects, computes features, and refits as labels come.

It has a low priority, so that the person never waits for it. Messages are pickles on its standard input and output.
"""

import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from coral_lightning.data.dataset import Images
from coral_lightning.data.images.cache import open_training_cache
from coral_lightning.data.read.source import Source, text_frame
from coral_lightning.data.split.assignment import Rows, assign_splits
from coral_lightning.data.split.copies import find_copies, link
from coral_lightning.data.split.keys import column_keys, key_of, path_keys
from coral_lightning.data.split.subjects import Basis, Subjects, find_subjects
from coral_lightning.errors import UserError, explain
from coral_lightning.ordinal.scale import Scale
from coral_lightning.plugins import import_plugins
from coral_lightning.settings import TrainSettings
from coral_lightning.system.digests import text_digests
from coral_lightning.system.startup import collect_garbage_rarely
from coral_lightning.training.plan import Machine, decide_plan
from coral_lightning.training.setup import outline_of, preprocessing_of
from coral_lightning.web.labelling.work import BLIND_SHARE

_MOST_BLIND, _CHUNK, _SECONDS_BETWEEN_SAVES = 500, 48, 60
Labels = dict[str, tuple[int, bool]]


class Task(NamedTuple):
    """The first message. Each later one holds all the `Labels`."""

    root: Path
    table: pd.DataFrame  # the `path`, the `group` and any `split` of each image, and the columns of the user's table
    scale: Scale
    settings: TrainSettings


def learn(task: Task, inbox: "queue.Queue[Labels]", report: Callable[..., None]) -> None:
    import_plugins(task.settings.plugins)
    keys, paths = task.settings.dataset, task.table["path"].tolist()
    plan = decide_plan(task.settings, outline_of(Source(task.root, text_frame(path=paths)), keys), None, Machine())
    cache, steps, notes = open_training_cache(task.root, paths, preprocessing_of(plan, None))
    report(unreadable=cache.errors, **{"white_level": steps.white_level} if steps.white_level else {})
    table = task.table[~task.table["path"].isin(list(cache.errors))]
    if table.empty:
        raise UserError("None of the images can be read.")
    images = Images(task.root, table["path"].to_numpy(object), steps, cache)
    subjects, units = _subjects(images, table, keys.groups)
    labels = _newest(inbox, {})
    blind = _blind_images(table, units, labels, task.settings)
    report(blind=set(images.paths[blind]), notes=[*notes, *subjects.notes()[:1]], status="Loading the model")

    from coral_lightning.web.labelling.suggestions import Suggester

    suggester, saved = Suggester(plan, images, units, task.scale), time.monotonic()
    order, fitted_on = np.argsort(text_digests(images.paths)), None  # as the page shows them
    while True:
        waiting = order[~suggester.store.has(order)]
        labels = _newest(inbox, labels, wait=not len(waiting) and fitted_on is labels)
        is_labelled = np.array([path in labels for path in images.paths[waiting]], dtype=bool)
        if len(waiting):
            suggester.store.get(np.r_[waiting[is_labelled], waiting[~is_labelled]][:_CHUNK])
            report(status=f"Looking at the images: {1 - len(waiting) / len(order):.0%}" * (len(waiting) > _CHUNK))
        if fitted_on is not labels and is_labelled.sum() <= _CHUNK:
            suggester.fit(fitted_on := labels)
            report(
                suggestions=suggester.suggestions(labels, order),
                fitted_on=len(labels),
                **{} if len(waiting) else {"status": ""},
            )
            if inbox.empty():
                report(score=suggester.score(labels))
        elif len(waiting) and suggester.wants_more:
            report(suggestions=suggester.suggestions(labels, order))
        if len(waiting) <= _CHUNK or time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
            suggester.store.save()
            saved = time.monotonic()


def _subjects(images: Images, table: pd.DataFrame, groups: str) -> tuple[Subjects, np.ndarray]:
    """As for training, but with no labels to help. Also returns a number that the images of one subject share."""
    nothing, records = np.zeros(len(table), dtype=np.int64), images.cache.records
    pictures = find_copies(images.digests, images.signatures, nothing)
    if table["group"].any():
        subjects = Subjects(key_of("the given groups", table["group"].to_numpy(object)), Basis.GIVEN)
    elif groups == "none":
        subjects = Subjects.none(len(table), Basis.INDEPENDENT)
    else:
        columns = {name: table[name].to_numpy(object) for name in table if name not in ("path", "group", "split")}
        keys = [*column_keys(columns, records["patient"]), *path_keys(images.paths, nothing)]
        subjects = find_subjects(keys, nothing, pictures, records["thumbnail"])
    return subjects, link(pictures, subjects.codes)


def _blind_images(table: pd.DataFrame, units: np.ndarray, labels: Labels, settings: TrainSettings) -> np.ndarray:
    """The table's own test images, and a random share of the subjects that have no training image."""
    paths, given = (table[name].to_numpy(object) for name in ("path", "split"))
    labelled = [("test" if labels[path][1] else "train") if path in labels else "" for path in paths]
    seen = np.where(given == "", labelled, given).astype(str)
    keys = replace(settings.dataset, test_share=min(BLIND_SHARE, _MOST_BLIND / len(paths)), val_share=0, fold=None)
    rows, is_test = Rows(np.zeros(len(paths), dtype=np.int64), units, text_digests(paths + "blind")), given == "test"
    with suppress(UserError):  # no subject is left
        is_drawn = assign_splits(rows, np.full(len(paths), ""), seen, keys) == "test"
        is_test |= is_drawn & (is_drawn.mean() < 0.5)  # with one or two subjects, none can be spared
    return is_test


def _newest(inbox: "queue.Queue[Labels]", labels: Labels, wait: bool = False) -> Labels:
    labels = inbox.get() if wait else labels
    while not inbox.empty():
        labels = inbox.get()
    return labels


def main() -> None:
    os.nice(10)
    collect_garbage_rarely()
    source, outbox = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get into the messages
    sys.path += [folder for folder in pickle.load(source) if folder not in sys.path]  # where the plugins are
    task, inbox = Task(*pickle.load(source)), queue.Queue[Labels]()

    def receive() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put(pickle.load(source))
        os.killpg(0, signal.SIGKILL)  # the server has ended

    def report(**news: Any) -> None:
        pickle.dump(news, outbox)
        outbox.flush()

    threading.Thread(target=receive, daemon=True).start()
    try:
        learn(task, inbox, report)
    except (UserError, OSError, ModuleNotFoundError) as error:
        report(status=f"There are no suggestions. {explain(error)}")


if __name__ == "__main__":
    main()
