"""Fit a model, then score its best checkpoint on the test split."""

from coral_lightning.cli.entry import run_command
from coral_lightning.cli.launch import train
from coral_lightning.settings import TrainSettings


def main() -> None:
    run_command("train", TrainSettings, train)


if __name__ == "__main__":
    main()
