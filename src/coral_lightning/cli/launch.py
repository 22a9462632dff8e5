"""Claiming a run directory, and supervising the process that trains in it."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from coral_lightning.cli.run_config import new_config, resumed_config
from coral_lightning.errors import UserError
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.training.worker import JOB_VARIABLE, REFUSED

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WORKER_DEFAULTS = {
    "HF_HUB_VERBOSITY": "error",
    # With OpenMP's default busy-waiting, two runs that share the cores each slow down many times over.
    "GOMP_SPINCOUNT": "5000",
}


def train(config: DictConfig) -> float | None:
    """Run one job of a command or a sweep. Returns the validation MAE, for sweepers to minimise."""
    hydra = HydraConfig.get()
    output, overrides = Path(hydra.runtime.output_dir), list(hydra.overrides.task)
    try:
        if config.resume:
            run = RunDirectory(Path(config.resume).expanduser().absolute())
            return _run(run, resumed_config(run, config, overrides), may_continue=True)
        run, settings = RunDirectory(output), new_config(config)
        is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and run.is_taken
        return _run(run, settings, may_continue=is_requeued and run.read_config() == settings)
    except UserError as error:
        if hydra.mode == RunMode.MULTIRUN:  # Hydra reports only the first failure, and only at the end
            print(f"Job {hydra.job.num} failed: {error}", file=sys.stderr)
        raise
    finally:
        if output != Path.cwd():
            with suppress(OSError):
                output.rmdir()  # Hydra makes it even when it goes unused


def _run(run: RunDirectory, config: dict[str, Any], may_continue: bool) -> float | None:
    # Under torchrun or srun every rank comes through here, but only the first one writes.
    is_first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "NODE_RANK"))
    if may_continue and run.is_finished:
        print(f"{run.path} has already finished; there is nothing to resume.")
    else:
        with ExitStack() as stack:
            if is_first:
                stack.enter_context(run.locked())
                if run.is_taken and not may_continue:
                    raise UserError(
                        f"{run.path} already holds a run. Choose another hydra.run.dir or hydra.sweep.dir, "
                        f"or continue it:\n  {_resume_command(run)}"
                    )
                run.start(config)
            _supervise(run, config)
    return run.read_metrics()["val"].get("mae") if is_first else None


def _supervise(run: RunDirectory, config: dict[str, Any]) -> None:
    job = json.dumps({"directory": str(run.path), "config": config})
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "coral_lightning.training.worker"],
        env={**_WORKER_DEFAULTS, **os.environ, JOB_VARIABLE: job},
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
            stop()  # ranks that outlived the first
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
    return shlex.join(["python", "-m", "coral_lightning.train", f"resume={run.path}"])
