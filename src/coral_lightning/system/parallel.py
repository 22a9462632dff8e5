"""Counts the cores that this process may use, and maps a function over them in order."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroups version 2, and version 1


def usable_cores() -> int:
    """Count the cores within the CPU affinity and a container's quota. Importing joblib for this slows the start."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # without a quota, the file is missing or says "max" or -1
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_threads() -> int:
    """Count the threads that a numerical library may start: one for each core, unless OMP_NUM_THREADS is lower."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(usable_cores(), int(limit)) if limit.isdecimal() and int(limit) else usable_cores()


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def whole_chunks(items: Iterable[Item], size: int, key: Callable[[Item], object]) -> Iterator[list[Item]]:
    """Like `chunks`, but neighbours with the same key stay together, so a chunk may be longer.

    >>> list(whole_chunks("aabcc", 1, key=str))
    [['a', 'a'], ['b'], ['c', 'c']]
    """
    for_now: list[Item] = []
    for _, alike in groupby(items, key):
        for_now += alike
        if len(for_now) >= size:
            yield for_now
            for_now = []
    if for_now:
        yield for_now


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Work like `map`. Each core gets only a few items at a time, so memory does not grow with the input."""
    remaining = iter(items)
    first = list(islice(remaining, usable_cores()))
    if len(first) < 2:
        yield from map(function, chain(first, remaining))
        return
    pool = _pool(len(first))
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(first, remaining):
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _pool(workers: int) -> Executor:
    # Processes are faster than threads on small images, but only a forked one starts without importing torch again.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(workers)
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), initializer=_follow_parent)


def _follow_parent() -> None:
    """Make a pool's process exit when its parent is killed. It would otherwise wait for ever."""

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()
