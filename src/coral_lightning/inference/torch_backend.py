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
from coral_lightning.model.decoder import Decoder, Encoder
from coral_lightning.model.devices import choose_device, explaining_memory, has_fast_bf16, true_fp32
from coral_lightning.model.model import Model
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.ordinal.outputs import Outputs


class TorchBackend:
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
            self.decoder.calibration(),
            self.decoder.flags_unfamiliar,
        )
        self.batch_size = inference_batch_size(self.device.type, max(m.spec.preprocessing.size for m in models))
        self.lock = threading.Lock()  # the encoders' hooks sit on shared modules

    @torch.no_grad()
    def run(self, crops: Mapping[Preprocessing, np.ndarray], thresholds: np.ndarray) -> Outputs:
        encoded = [self.encode(place, crops[model.spec.preprocessing]) for place, model in enumerate(self.models)]
        outputs = self.decoder(encoded, torch.from_numpy(thresholds))
        if not outputs.probabilities.isfinite().all():
            raise UserError("The model's outputs are not finite. Its weights are damaged; train it again.")
        return Outputs(*(part.numpy() for part in outputs))

    @torch.no_grad()
    def encode(self, member: int, crops: np.ndarray) -> list[Tensor]:
        with (
            self.lock,
            explaining_memory("Use device=cpu, or free the GPU."),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16),
            true_fp32(),
        ):
            return [part.cpu() for part in self.encoders[member](torch.from_numpy(crops).to(self.device))]

    @torch.no_grad()
    def validation(self, thresholds: np.ndarray | None) -> tuple[Outputs, np.ndarray] | None:
        """The outputs on the validation images, and their labels' values."""
        if not (stored := self.decoder.validations()):
            return None
        outputs = self.decoder.read(
            [part.logits for part in stored], None if thresholds is None else torch.tensor(thresholds)
        )
        return Outputs(*(part.numpy() for part in outputs)), stored[0].values.numpy()

    def _placed(self, model: Model) -> OrdinalNetwork:
        """On the CPU the network is shared with the caller; a GPU gets a copy, so that the caller's stays put."""
        network = model.network if self.device.type == "cpu" else copy.deepcopy(model.network)
        with explaining_memory("Use device=cpu, or free the GPU."):
            network.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        network.head.cpu()
        return network
