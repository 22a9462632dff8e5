"""Claiming a run directory, and training in it: in this process, or in one that it supervises. Imports no torch."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from coral_lightning.configuration.stored import new_config, require_dataset, resumed_config
from coral_lightning.data.read.tables import write_json_lines
from coral_lightning.errors import UserError, explain, paste
from coral_lightning.runs.directory import RUN_FILES, TABLE, RunDirectory
from coral_lightning.settings import as_list
from coral_lightning.training.worker import JOB_VARIABLE, REFUSED

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WORKER_DEFAULTS = {
    "HF_HUB_VERBOSITY": "error",
    # With OpenMP's default busy-waiting, two runs that share the cores each slow down many times over.
    "GOMP_SPINCOUNT": "5000",
    # glibc would hand each step's activations back to the system, and fault them in again at the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}


def launch(
    config: DictConfig,
    overrides: Sequence[str],
    output: Path,
    in_process: bool,
    callbacks: Sequence[Any] = (),
    frame: Any = None,
    started: float | None = None,
) -> RunDirectory:
    """Start or resume the run that `config` describes, and wait for it. `frame` is a DataFrame to train on."""
    if sys.platform == "win32":
        raise UserError("Training does not run on Windows itself. Run it in WSL, which `wsl --install` sets up.")
    started = started or time.time()
    if config.resume:
        run, may_continue = RunDirectory(Path(config.resume).expanduser().absolute()), True
        stored = resumed_config(run.read_config(), config, overrides)
    else:
        require_dataset(config)
        run, stored = RunDirectory(output), new_config(config, overrides)
        is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and run.is_taken
        if may_continue := is_requeued and run.read_config()["command"] == stored["command"]:
            stored = run.read_config()
    if may_continue and run.is_finished:
        print(f"{run.path} has already finished; there is nothing to resume.")
        return run
    devices = stored["trainer"]["devices"]
    is_single = stored["trainer"]["num_nodes"] == 1 and (len(devices) if isinstance(devices, list) else devices) == 1
    if callbacks and not is_single:
        raise UserError(
            f"With trainer.devices={devices}, other processes train. Give the callbacks as keys: callbacks=..."
        )
    overwrite, stored["overwrite"] = stored.get("overwrite"), False
    with ExitStack() as stack:
        if is_first_process():
            stack.enter_context(run.locked())
            if not may_continue:
                _refuse_losses(run, stored, overwrite)
                if overwrite:
                    stack.enter_context(run.replaced())
                if frame is not None:
                    stored["dataset"]["file"] = str(write_json_lines(frame, run.path / TABLE))
            run.start(stored)
        is_planned = may_continue and run.has_split
        if in_process and is_single:
            _train_here(run, stored, is_planned, started, callbacks)
        else:
            _supervise(run, stored, is_planned, started)
    return run


def is_first_process() -> bool:
    """Under torchrun or srun every process launches, but only the first one writes."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "NODE_RANK"))


def _refuse_losses(run: RunDirectory, config: dict[str, Any], overwrite: object) -> None:
    inputs = [*as_list(config["dataset"]["file"]), config["init"], config["cost"], config["backbone"]["pretrained"]]
    own = {run.path.resolve(), *((run.path / name).resolve() for name in RUN_FILES)}
    if clash := next((path for path in inputs if isinstance(path, str) and Path(path).resolve() in own), None):
        raise UserError(f"{clash} is an input, which would be lost. Choose another hydra.run.dir.")
    if run.is_taken and not overwrite:
        raise UserError(
            f"{run.path} already holds a run, or files named like a run's. Choose another hydra.run.dir or "
            f"hydra.sweep.dir, replace it with overwrite=true, or continue it:\n  {_resume_command(run)}"
        )


def _train_here(
    run: RunDirectory, config: dict[str, Any], is_planned: bool, started: float, callbacks: Sequence[Any]
) -> None:
    from coral_lightning.training.job import run_job

    try:
        run_job(config, is_planned, run, started, callbacks)
    except (UserError, OSError) as error:
        with suppress(UserError):
            run.write_error(explain(error))
        raise
    except KeyboardInterrupt:
        print(f"\nStopped. Continue with:\n  {_resume_command(run)}", file=sys.stderr)
        raise


def _supervise(run: RunDirectory, config: dict[str, Any], is_planned: bool, started: float) -> None:
    facts = {"directory": str(run.path), "config": config, "is_planned": is_planned, "started": started}
    job = json.dumps(facts | {"modules": sys.path})
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "coral_lightning.training.worker"],
        # A notebook passes on its own matplotlib backend, which the worker may be unable to import.
        env={**_WORKER_DEFAULTS, **os.environ, "MPLBACKEND": "agg", JOB_VARIABLE: job},
        stdin=subprocess.PIPE,
        process_group=0,
    ) as worker:
        received: list[int] = []

        def stop(number: int = 0, _: object = None) -> None:
            received.append(number)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)  # safe at any moment, as every write is atomic

        handlers = {number: signal.signal(number, stop) for number in _STOP_SIGNALS}
        try:
            status = worker.wait()
        finally:
            stop()  # processes that outlived the first
            for number, handler in handlers.items():
                signal.signal(number, handler)

    if received[0]:
        print(f"\nStopped. Continue with:\n  {_resume_command(run)}", file=sys.stderr)
        sys.exit(128 + received[0])  # not an Exception, so it ends a sweep too
    if status:
        hint = " If memory ran out, lower batch_size." if status == -signal.SIGKILL else ""
        cause = run.read_error() or f"Training stopped with status {status}.{hint}"
        raise UserError(cause if status == REFUSED else f"{cause}\nContinue with:\n  {_resume_command(run)}")


def _resume_command(run: RunDirectory) -> str:
    return f"python -m coral_lightning.train {paste('resume', str(run.path))}"
