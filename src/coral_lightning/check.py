"""Read and split the data as `train` would, and show the result without training."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import given_overrides, run_from_shell
from coral_lightning.settings import TrainSettings


@dataclass(frozen=True)
class CheckOptions(TrainSettings):
    output: str = MISSING


def check(config: DictConfig) -> None:
    from coral_lightning.training.checking import check_data

    output = Path(str(config.output)).expanduser()
    check_data(config, given_overrides(), output)


def main() -> None:
    run_from_shell("check", CheckOptions, check)


if __name__ == "__main__":
    main()
