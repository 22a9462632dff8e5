"""Refuses keys of `train` that are out of range or contradict each other, before any work is done."""

from coral_lightning.errors import UserError, require_choice
from coral_lightning.settings import MIRRORS, TrainSettings


def check_keys(settings: TrainSettings, devices: int) -> None:
    batch, augment = settings.batch_size, settings.dataset.augment
    if batch is not None and (batch % devices or batch < 2 * devices):
        raise UserError(
            f"batch_size={batch} is the total over {devices} device(s), "
            f"so it must be a multiple of {devices} and at least {2 * devices}."
        )
    if not isinstance(settings.backbone.pretrained, bool | str | None):
        raise UserError(f"backbone.pretrained={settings.backbone.pretrained} must be true, false or a weights file.")
    if settings.time_budget is not None and not settings.time_budget > 0:
        raise UserError(f"time_budget={settings.time_budget} must be a number of seconds.")
    if settings.time_budget is not None and devices > 1:
        raise UserError("time_budget measures one device. Drop it, or set trainer.devices=1.")
    require_choice("train_on", settings.train_on, ["ratings", "consensus"])
    require_choice("dataset.combine", settings.dataset.combine, ["mean", "max"])
    if settings.dataset.case_column is None and settings.dataset.combine != "mean":
        raise UserError("dataset.combine joins the images of a case, so it needs dataset.case_column.")
    if settings.head.closed_form and devices > 1:
        raise UserError("experiment=instant uses one device. Set trainer.devices=1.")
    for key in MIRRORS:
        if not isinstance(mirror := getattr(augment, key), bool):
            require_choice(f"dataset.augment.{key}", mirror, ["true", "false", "auto"])
    if settings.augment is not None:
        require_choice("augment", str(settings.augment).lower(), ["true", "false", "light"])
    for name in ("shift", "min_scale", "colour", "erase", "tint", "blur", "noise"):
        if not 0 <= (share := getattr(augment, name)) <= 1 or (name == "min_scale" and share == 0):
            raise UserError(f"dataset.augment.{name}={share} must be a share between 0 and 1.")
