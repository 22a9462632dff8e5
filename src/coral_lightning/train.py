"""Fit a model, then score its best checkpoint on the test split."""

import os
import time
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from coral_lightning.cli.entry import given_overrides, run_from_shell
from coral_lightning.settings import TrainSettings
from coral_lightning.training.launch import is_first_process, launch


def train(config: DictConfig) -> float | None:
    """One job of a command or a sweep. Returns the validation MAE, for sweepers to minimise."""
    hydra, in_process = HydraConfig.get(), os.environ.get("CORAL_IN_PROCESS") == "1"
    output = Path(hydra.runtime.output_dir)
    # Until now this process has only computed, so its CPU time is its age.
    age = time.process_time() if hydra.mode == RunMode.RUN and not in_process else 0
    try:
        run = launch(config, given_overrides(), output, in_process, started=time.time() - age)
    finally:
        if output != Path.cwd():
            with suppress(OSError):
                output.rmdir()  # Hydra makes it even when it goes unused
    return run.read_metrics()["val"].get("mae") if is_first_process() else None


def main() -> None:
    run_from_shell("train", TrainSettings, train)


if __name__ == "__main__":
    main()
