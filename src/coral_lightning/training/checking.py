"""The work of `check`: set a run up, and report on its data without training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from coral_lightning.configuration.stored import new_config, require_dataset, settings_from
from coral_lightning.data.read.cost_file import read_cost
from coral_lightning.errors import UserError
from coral_lightning.reporting.data_page import write_data_page
from coral_lightning.runs.directory import REPORT, SPLITS
from coral_lightning.settings import as_list
from coral_lightning.system.files import write_frame_as_csv
from coral_lightning.system.outputs import OutputGuard
from coral_lightning.training.plan import Machine
from coral_lightning.training.setup import set_up


def check_data(config: DictConfig, overrides: Sequence[str], output: Path) -> None:
    """Write splits.csv and report.html into `output`. Then raise the UserError at which `train` would stop, if any."""
    require_dataset(config)
    stored = {key: value for key, value in new_config(config, overrides, "check").items() if key != "output"}
    settings = settings_from(stored)
    guard = OutputGuard("check", [output / SPLITS, output / REPORT], as_list(settings.dataset.file), settings.overwrite)
    dataset, stop = None, None
    try:
        # Unreadable files are left out at first, so that the report shows everything else too.
        setup = set_up(replace(settings, dataset=replace(settings.dataset, skip_bad=True)), Machine())
        dataset = setup.dataset
        dataset = setup.checked().dataset
        for scale in dataset.scales.values():
            read_cost(settings.cost, scale)
        if (bad := dataset.images.cache.errors) and not settings.dataset.skip_bad:
            raise UserError(
                f"{len(bad):,} images cannot be used, such as {': '.join(next(iter(bad.items())))}. "
                "Mend them, or leave them out with dataset.skip_bad=true."
            )
    except UserError as error:
        stop = error
    if dataset:
        with guard.writing(output / SPLITS) as file:
            write_frame_as_csv(file, dataset.table)
    else:
        guard.remove_stale(output / SPLITS)
    with guard.writing(output / REPORT) as file:
        write_data_page(file, dataset, stop, settings.command, settings.embed_images)
    print(f"Report: {output / REPORT}", flush=True)
    if stop:
        raise stop
