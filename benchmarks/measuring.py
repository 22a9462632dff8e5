"""What the benchmarks share: generated images, timed processes and Markdown tables."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from PIL import Image

from coral_lightning.runs.directory import RunDirectory
from coral_lightning.system.parallel import chunks, parallel_map, usable_cores


class Measured(NamedTuple):
    seconds: float
    gigabytes: float  # the peak over all its processes, apart from mapped files
    output: str


def command(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"coral_lightning.{name}", *map(str, arguments)]


def measure(arguments: list[str], must_succeed: bool = True, env: dict[str, str] | None = None) -> Measured:
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | (env or {}))
        waiting = threading.Thread(target=process.wait)  # a wait with a timeout would only poll
        waiting.start()
        while waiting.join(0.25) or waiting.is_alive():
            peak = max(peak, _private_bytes(process.pid))
        status = process.returncode
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if status and must_succeed:
        sys.exit(f"Failed: {' '.join(arguments)}\n{output}")
    return Measured(seconds, peak / 1e9, output)


def _private_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in [process, *process.children(recursive=True)]:
            memory = member.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def previous_release(work: Path) -> dict[str, str]:
    """The environment in which commands run release 0.2.0, taken from this clone's history."""
    folder = work / "release"
    if not folder.exists():
        folder.mkdir()
        archive = subprocess.check_output(["git", "archive", "358674b", "src", "conf"], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(folder / "src")}


def train(run: Path, *keys: object, env: dict[str, str] | None = None) -> tuple[Measured, dict[str, Any]]:
    measured = measure(command("train", *keys, f"hydra.run.dir={run}"), env=env)
    for line in measured.output.splitlines():
        if "without acceleration" in line:  # the figures would pass for those of the fast path
            print(line, flush=True)
    return measured, RunDirectory(run).read_metrics()


def generate_images(folder: Path, count: int, side: int = 200) -> Path:
    """Blotchy JPEGs under UTKFace's names. Their labels mean nothing."""
    folder.mkdir(parents=True)
    list(parallel_map(partial(_draw, folder, side), chunks(range(count), 256)))
    return folder


def _draw(folder: Path, side: int, numbers: list[int]) -> None:
    for number in numbers:
        blotches = np.random.default_rng(number).integers(256, size=(12, 12, 3), dtype=np.uint8)
        image = Image.fromarray(blotches).resize((side, side), Image.Resampling.BILINEAR)
        image.save(folder / f"{21 + number % 40}_0_0_{number:07d}.jpg")


def use_fresh_cache(folder: Path) -> str:
    os.environ["CORAL_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    return os.environ["CORAL_CACHE_DIR"]


def print_hardware() -> None:
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cpu = f"{usable_cores()} cores ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    print(f"{cpu}, {gpu}, Python {platform.python_version()}, torch {torch.__version__}", flush=True)


def median_and_range(values: list[float], decimals: int = 1) -> str:
    median, low, high = (f"{pick(values):,.{decimals}f}" for pick in (statistics.median, min, max))
    return f"{median} ({low} to {high})" if len(values) > 1 else median


def print_table(header: list[str], rows: list[list[object]]) -> None:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [header, *rows]]
    print("\n".join(["", lines[0], "|---|" + "--:|" * (len(header) - 1), *lines[1:]]), flush=True)
