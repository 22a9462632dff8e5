"""Compare every run under a folder."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import run_from_shell, typed
from coral_lightning.cli.options import CommandOptions


@dataclass
class ReportOptions(CommandOptions):
    runs: str = MISSING
    output: str | None = None


def report(config: DictConfig) -> None:
    options: ReportOptions = typed(config)
    from coral_lightning.reporting.comparison import write_comparison

    runs = Path(options.runs).expanduser()
    write_comparison(runs, Path(options.output).expanduser() if options.output else runs / "report", options.overwrite)


def main() -> None:
    run_from_shell("report", ReportOptions, report)


if __name__ == "__main__":
    main()
