"""Finding out, on the validation images, whether a mirror keeps the label."""

from typing import Any, cast

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from coral_lightning.progress import say
from coral_lightning.training.datamodule import OrdinalDataModule
from coral_lightning.training.module import OrdinalModule
from coral_lightning.training.plan import Schedule

_AXES = {"flip": 2, "flip_vertical": 1}
_EARLIEST = 0.25  # share of the run; before it, a model may not yet have learned a cue that has a direction
_FEWEST_IMAGES, _MOST_IMAGES = 20, 256
_LEARNED, _GAIN_KEPT = 0.75, 0.9


class TryMirrors(Callback):
    """A model that has never seen mirrored images, yet grades them as well as the originals, may train on them.

    It decides once, at the end of the first epoch at which the model has clearly learned something.
    """

    def __init__(self, data: OrdinalDataModule, schedule: Schedule) -> None:
        self.data, self.schedule = data, schedule
        self.kept: list[str] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self.kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._keep(state_dict["kept"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_time = _EARLIEST * self.schedule.steps <= trainer.global_step < self.schedule.steps
        if self.kept is None and is_time and len(self.data.data.split("val")) >= _FEWEST_IMAGES:
            with trainer.precision_plugin.forward_context():
                self._keep(trainer.strategy.broadcast(self._harmless_mirrors(cast(OrdinalModule, pl_module))))
            if self.kept and trainer.is_global_zero:
                say(f"Mirrored validation images score as well, so training goes on with {' and '.join(self.kept)}.")

    def _keep(self, kept: list[str] | None) -> None:
        self.kept = kept
        for name in kept or []:
            setattr(self.data.augmentation, name, True)

    @torch.no_grad()
    def _harmless_mirrors(self, module: OrdinalModule) -> list[str] | None:
        network, data = module.final_network, self.data.data
        rows = data.split("val").sample(frac=1, random_state=0).head(_MOST_IMAGES)
        pixels = torch.from_numpy(data.preprocessing.centre(data.pixels[rows["slot"]]))
        true = torch.tensor(rows["rank"].to_numpy())

        def error(images: Tensor) -> float:
            """Of the distribution's mean, which moves with small changes that rounding would hide."""
            logits = torch.cat([network(batch.to(module.device)) for batch in images.split(module.batch_size)])
            return (network.head.exceedance(logits).sum(1).cpu() - true).abs().mean().item()

        was_training = network.training
        network.eval()
        try:
            plain, constant = error(pixels), (true - true.float().mean()).abs().mean().item()
            if not plain < _LEARNED * constant:
                return None
            limit = constant - _GAIN_KEPT * (constant - plain)
            untried = [name for name in _AXES if _is_open(self.data, name)]
            return [name for name in untried if error(pixels.flip(_AXES[name])) < limit]
        finally:
            network.train(was_training)


def _is_open(data: OrdinalDataModule, name: str) -> bool:
    """A mirror that is already on, or that the command turns off, is not tried."""
    return not (getattr(data.augmentation, name) or data.settings.is_given(f"dataset.augment.{name}"))
