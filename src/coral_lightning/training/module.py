"""The LightningModule, which trains and validates a model."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from coral_lightning.configuration.overrides import compose_training
from coral_lightning.configuration.stored import new_config, settings_from, without_paths
from coral_lightning.data.batches import derived_seed
from coral_lightning.data.provenance import Provenance
from coral_lightning.data.read.labels import scale_from_ranks
from coral_lightning.errors import UserError
from coral_lightning.model.decoder import Decoder
from coral_lightning.model.model import Calibration, Model, TargetCalibration
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.shortcuts import FrozenOutputs, use_quickest_kernels
from coral_lightning.ordinal.predictions import column_name
from coral_lightning.ordinal.scale import Label, describe_scales
from coral_lightning.plugins import import_plugins
from coral_lightning.runs.checkpoint import pack, read_checkpoint, unpack
from coral_lightning.settings import TrainSettings
from coral_lightning.training.datamodule import OrdinalDataModule
from coral_lightning.training.loss import TrainingLoss, weights_by_target
from coral_lightning.training.new_model import model_for_data, new_model, provenance_for
from coral_lightning.training.optimization import MovingAverage, create_optimizer, learning_rates, loss_weights
from coral_lightning.training.own_batches import as_batch
from coral_lightning.training.plan import Machine, Outline, Plan, Survey, decide_plan
from coral_lightning.training.schedule import Schedule
from coral_lightning.training.setup import load_parent, preprocessing_of
from coral_lightning.training.validation import Scored, joint_scores, score_outputs

_ASSUMED_IMAGES = 1024  # in a user's own loader
_STEPS_BETWEEN_LOGS = 25  # logging takes a fifth of the host's time in a step, and checking waits for the GPU
_LONGEST_OPEN_WARMUP = 200  # steps; a Trainer's max_epochs may be no more than a ceiling for early stopping


class OrdinalModule(LightningModule):
    """An ordinal image model for use with your own Lightning `Trainer`. Its checkpoints open with `load`.

    It logs `train_loss`, and `loss`, `mae`, `rmse` and `accuracy` with `val_` or `test_` in front.

    Args:
        source: An `OrdinalDataModule`, whose overrides then apply here too. For your own DataLoader, give the ranks
            instead, lowest first. Its batches are then images of (3, size, size), as uint8 or from 0 to 1, and rank
            indices.
        *overrides: Keys as `coral-lightning train` takes them, if `source` is a list of ranks.
        settings: For this package's own use, when `source` is a stored model.

    Example:
        >>> module = OrdinalModule(["none", "mild", "severe"], "backbone=tiny", "image_size=32")
        >>> module(torch.zeros(4, 32, 32, 3)).shape  # the logits of "above none" and "above mild"
        torch.Size([4, 2])
    """

    task_weights: Tensor
    class_weights: Tensor

    def __init__(
        self,
        source: OrdinalDataModule | Sequence[Label] | Model,
        *overrides: str,
        settings: TrainSettings | None = None,
    ) -> None:
        super().__init__()
        if isinstance(source, OrdinalDataModule):
            if overrides:
                raise UserError("Give the overrides to OrdinalDataModule; the module takes them from there.")
            settings, model = source.plan, model_for_data(source.start)
        elif isinstance(source, Model):
            settings, model = settings or TrainSettings(), source
        else:
            settings, model = _for_ranks(source, overrides)
        if settings.head.closed_form:
            raise UserError("experiment=instant has no training loop. Use fit() for it, or choose another experiment.")
        self.settings, self._start = settings, model
        source = ()  # or Lightning would compare it with the hyperparameters, which fails for an array
        self.save_hyperparameters(asdict(settings))
        self.network = model.network.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        use_quickest_kernels(self.network)
        if settings.backbone.pretrained:
            self.network.freeze(settings.backbone.frozen or 0, bool(settings.backbone.frozen_depthwise))
        self.averaged = copy.deepcopy(self.network).requires_grad_(False).eval() if settings.optimizer.average else None
        task_weights, class_weights = map(torch.cat, zip(*loss_weights(settings, model), strict=True))
        self.register_buffer("task_weights", task_weights)
        self.register_buffer("class_weights", class_weights)
        self.schedule: Schedule | None = None  # by default, as long as the Trainer's run
        self.fast_loss: Callable[..., Tensor] | None = None
        targets = tuple(replace(part, refitted=None) for part in model.calibration.targets)
        self.calibration, self.val_mae = replace(model.calibration, targets=targets), model.val_mae
        self._evaluated: list[tuple[Tensor, ...]] = []

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, **_: Any) -> Self:  # type: ignore[override]
        """Open any of this package's checkpoints, without running code from it."""
        content = read_checkpoint(Path(checkpoint_path))
        settings = settings_from(content.get("hyper_parameters", {}))
        return cls(unpack(content, Path(checkpoint_path)), settings=settings).to(map_location or "cpu")

    @property
    def final_network(self) -> OrdinalNetwork:
        """The weights that are validated and saved as the model: the moving average, if there is one."""
        return self.network if self.averaged is None else self.averaged

    @property
    def model(self) -> Model:
        """The model as it stands now."""
        state: Any = {"calibration": self.calibration, "val_mae": self.val_mae, "epoch": self.current_epoch + 1}
        return replace(self._start, network=self.final_network, **state)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.final_network(pixels)

    def training_loss(self) -> TrainingLoss:
        return TrainingLoss(self.network, self.task_weights, self.class_weights, self._start.spec.combine)

    @property
    def weights_by_target(self) -> Sequence[tuple[Tensor, Tensor]]:
        """The weights of each target's tasks and classes."""
        return weights_by_target(self.network, self.task_weights, self.class_weights)

    def setup(self, stage: str) -> None:
        spec, data = self._start.spec, self._datamodule
        if data and (data.data.scales, data.data.images.preprocessing.size) != (spec.scales, spec.preprocessing.size):
            raise UserError(
                f"The data must have the model's scale, {describe_scales(spec.scales)}, and "
                f"image_size={spec.preprocessing.size}."
            )

        before = self._start.provenance
        if stage == "fit" and data and data.data.fingerprints != before.fingerprints:  # a loaded model meets new images
            self._start = replace(self._start, provenance=provenance_for(data.plan, data.data, before))

    def configure_optimizers(self) -> Any:
        if self.schedule is None:
            steps = self.trainer.estimated_stepping_batches
            is_endless = not 0 < steps < float("inf")
            schedule = Schedule.of(self.settings.optimizer, 1 if is_endless else int(steps), 1)
            schedule.warmup_steps = min(schedule.warmup_steps, _LONGEST_OPEN_WARMUP)
            schedule.is_constant |= is_endless
        else:
            schedule = self.schedule
        data = self._datamodule
        self.batch_size = data.batch_size(self.trainer.world_size) if data else self.settings.batch_size or 32
        rates = learning_rates(self.settings, self.network.backbone, self.batch_size)
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        optimizer = create_optimizer(self.network, self.settings, rates, fused)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule.factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        self._loss = self.fast_loss or self.training_loss().forward
        frozen = self.settings.backbone.frozen if self.settings.backbone.pretrained else 0
        reuses = frozen and self.device.type == "cpu" and not self.fast_loss
        self._frozen_outputs = FrozenOutputs(self.network, frozen) if frozen and reuses else None
        decay = self.settings.optimizer.average
        self._average = MovingAverage(self.averaged, self.network, decay) if self.averaged and decay else None
        # What was fitted to the old weights does not hold for new ones.
        spec = replace(self._start.spec.with_targets(adjustment=None, operating_point=None), unfamiliar_limit=1.0)
        self._start, self.calibration = replace(self._start, spec=spec), Calibration(self.calibration.targets)

    def on_train_epoch_start(self) -> None:
        # Dropout then depends on the epoch alone, so resuming needs no stored random state.
        torch.manual_seed(derived_seed(self.settings.seed, self.current_epoch, self.global_rank + 1))
        self._unlogged: list[tuple[Tensor, int]] = []

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        batch = as_batch(batch, self._start.spec)
        if self.calibration.targets:  # the weights are about to change
            self.calibration, self.val_mae = Calibration(), None
        with self._frozen_outputs.reusing(batch) if self._frozen_outputs else nullcontext(batch.pixels) as pixels:
            loss = self._loss(pixels, *batch.labels or [batch.target])
        self._unlogged.append((loss.detach() * len(batch.target), len(batch.target)))
        is_last = self.trainer.is_last_batch or (self.schedule and self.global_step + 1 >= self.schedule.steps)
        if is_last or batch_index % _STEPS_BETWEEN_LOGS == 0:
            sums, counts = zip(*self._unlogged, strict=True)
            self._unlogged.clear()
            mean = torch.stack(sums).sum() / sum(counts)
            self._require_finite(mean)
            self.log("train_loss", mean, on_step=False, on_epoch=True, batch_size=sum(counts), sync_dist=True)
        return loss

    def on_train_end(self) -> None:
        self._frozen_outputs = None  # frees their memory

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.global_step
        super().optimizer_step(*args, **kwargs)
        if self._average:
            self._average.update(step)

    def on_train_epoch_end(self) -> None:
        self._require_finite(torch.stack(torch._foreach_norm(list(self.network.parameters()))))

    def validation_step(self, batch: Any, batch_index: int) -> None:
        batch = as_batch(batch, self._start.spec)
        self._evaluated.append((*self.final_network.logits(batch.pixels), batch.target, batch.index))

    def on_validation_epoch_end(self) -> None:
        results, self.val_mae = self._log_evaluation("val")
        targets = tuple(TargetCalibration(result and result.validation) for result in results)
        self.calibration = replace(self.calibration, targets=targets)

    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def predict_step(self, batch: Any, batch_index: int) -> dict[str, Any]:
        batch = as_batch(batch, self._start.spec)
        if self._start.spec.combine:
            raise UserError("A batch may hold only a part of a case. Predict with load(CHECKPOINT).predict instead.")
        found: dict[str, Any] = {"index": batch.index}
        for number, (spec, logits) in enumerate(
            zip(self._start.spec.targets, self.final_network.logits(batch.pixels), strict=True)
        ):
            outputs: dict[str, Any] = Decoder([self.model], number).read([logits.float().cpu()])
            outputs["prediction"] = spec.scale.labels(outputs["rank"].numpy())
            found |= {column_name(spec.name, name): outputs[name] for name in ("prediction", "rank", "probabilities")}
        return found

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(pack(self.model), hyper_parameters=without_paths(asdict(self.settings)))

    @property
    def _datamodule(self) -> OrdinalDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, OrdinalDataModule) else None

    def _log_evaluation(self, stage: str) -> tuple[list[Scored | None], float | None]:
        """Score every image exactly once, whatever the number of devices."""
        parts = [self._from_all_devices(torch.cat(part)) for part in zip(*self._evaluated, strict=True)]
        self._evaluated.clear()
        if (index := parts[-1]).min() >= 0:
            distinct, place = index.unique(return_inverse=True)
            rows = torch.empty_like(distinct).index_copy_(0, place, torch.arange(len(index)))
            parts = [part[rows] for part in parts]
        (*logits, ranks, index), model = parts, self.model
        self._require_finite(torch.cat(logits, 1))
        data = self._datamodule.data if self._datamodule and index.min() >= 0 else None
        results = [
            score_outputs(model, target, logits[target].float(), index if data else ranks, data, weights)
            for target, weights in enumerate(self.weights_by_target)
        ]
        scores = joint_scores(model, results)
        self.log_dict({f"{stage}_{name}": value for name, value in scores.items()}, sync_dist=True)
        return results, scores.get("mae")

    def _from_all_devices(self, tensor: Tensor) -> Tensor:
        return self.trainer.strategy.all_gather(tensor).reshape(-1, *tensor.shape[1:]).cpu()

    def _require_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise UserError(
                f"Training diverged in epoch {self.current_epoch + 1}: the loss or the weights are not finite. "
                "Checkpoints of earlier epochs are kept. Start again with a lower optimizer.lr"
                + (
                    ", or with trainer.precision=32 if fp16 overflowed."
                    if self.trainer.precision == "16-mixed"
                    else "."
                )
            )


def _for_ranks(ranks: Sequence[Label], overrides: Sequence[str]) -> tuple[Plan, Model]:
    settings = settings_from(new_config(*compose_training(overrides)))
    if "balanced" in (settings.class_weights, settings.task_weights) or settings.task_weights == "paper":
        raise UserError("With your own loader the labels are not known beforehand, so give the weights as a list.")
    import_plugins(settings.plugins)
    parent = load_parent(settings)
    spec = parent.spec if parent else None
    plan = decide_plan(settings, Outline(_ASSUMED_IMAGES), spec, Machine()).after(Survey())
    return plan, new_model(
        plan, {"": scale_from_ranks(list(ranks))}, preprocessing_of(plan, spec), Provenance(), parent
    )
