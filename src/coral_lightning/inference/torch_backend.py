"""Running checkpoints in PyTorch: the backbones on any device, the decoder on the CPU."""

import copy
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.errors import UserError, require_choice
from coral_lightning.inference.backend import Description, inference_batch_size
from coral_lightning.model.calibration.intervals import Intervals
from coral_lightning.model.decoder import Decoder, Encoder
from coral_lightning.model.devices import choose_device, explaining_memory, has_fast_bf16, true_fp32
from coral_lightning.model.model import Model
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.ordinal.predictions import Predictions


class TorchBackend:
    """A `Backend` for one model or an ensemble."""

    def __init__(self, models: Sequence[Model], device: str = "auto", precision: str = "fp32", flip: bool = False):
        require_choice("precision", precision, ["fp32", "bf16", "auto"])
        self.device = choose_device(device)
        self._bf16 = precision == "bf16" or (precision == "auto" and has_fast_bf16(self.device))
        self.models = [replace(model, network=self._placed(model)) for model in models]
        self.encoders = [Encoder(model, flip) for model in self.models]
        self.decoder = Decoder(self.models)
        self.description = Description(
            [model.spec for model in models],
            [model.provenance for model in models],
            Intervals.fit(validation) if (validation := self.validation_predictions()) else None,
            self.decoder.flags_unfamiliar,
        )
        self.batch_size = inference_batch_size(self.device.type, max(m.spec.preprocessing.size.area for m in models))
        self.lock = threading.Lock()  # the encoders' hooks sit on shared modules

    @torch.no_grad()
    def run(self, crops: Mapping[Preprocessing, np.ndarray]) -> list[np.ndarray]:
        encoded = [self.encode(member, crops[model.spec.preprocessing]) for member, model in enumerate(self.models)]
        outputs = self.decoder(encoded)
        if not outputs["probabilities"].isfinite().all():
            raise UserError("The model's outputs are not finite. Its weights are damaged; train it again.")
        return [part.numpy() for part in outputs.values()]

    @torch.no_grad()
    def encode(self, member: int, crops: np.ndarray) -> list[Tensor]:
        """Run one member's encoder on a uint8 batch."""
        with (
            self.lock,
            explaining_memory("Use device=cpu, or free the GPU."),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16),
            true_fp32(),
        ):
            return [part.cpu() for part in self.encoders[member](torch.from_numpy(crops).to(self.device))]

    def validation_predictions(self) -> Predictions | None:
        return self.decoder.validation_predictions()

    def _placed(self, model: Model) -> OrdinalNetwork:
        """On the CPU the network is shared with the caller; a GPU gets a copy, so that the caller's stays put."""
        network = model.network if self.device.type == "cpu" else copy.deepcopy(model.network)
        with explaining_memory("Use device=cpu, or free the GPU."):
            network.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        network.head.cpu()
        return network
