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
from coral_lightning.ordinal.predictions import Predictions


class TorchBackend:
    """A `Backend` for one model or an ensemble."""

    def __init__(self, models: Sequence[Model], device: str = "auto", precision: str = "fp32", flip: bool = False):
        require_choice("precision", precision, ["fp32", "bf16", "auto"])
        self.device = choose_device(device)
        self._bf16 = precision == "bf16" or (precision == "auto" and has_fast_bf16(self.device))
        self.models = [replace(model, network=self._placed(model)) for model in models]
        self.encoders = [Encoder(model, flip) for model in self.models]
        self.decoders = [Decoder(self.models, target) for target in range(len(models[0].spec.targets))]
        specs = [model.spec for model in models]
        is_calibrated = any(target.operating_point or target.adjustment for spec in specs for target in spec.targets)
        if is_calibrated and (flip or len(models) > 1):
            raise UserError(
                "What calibrate has fitted holds only for the model as it was then, so not with flip=true or in an "
                "ensemble. Export those from the runs, and run calibrate on the ONNX file."
            )
        intervals = [decoder.intervals() for decoder in self.decoders]
        validated = (decoder.validation_predictions() for decoder in self.decoders)
        maes = [float(np.abs(found.errors).mean()) if found else None for found in validated]
        provenances = [model.provenance for model in models]
        self.description = Description(specs, provenances, intervals, self.decoders[0].flags_unfamiliar, maes)
        self.batch_size = inference_batch_size(self.device.type, max(m.spec.preprocessing.size.area for m in models))
        self.lock = threading.Lock()  # the encoders' hooks sit on shared modules

    @torch.no_grad()
    def run(self, crops: Mapping[Preprocessing, np.ndarray], cases: np.ndarray) -> list[dict[str, np.ndarray]]:
        encoded = [self.encode(member, crops[model.spec.preprocessing]) for member, model in enumerate(self.models)]
        results = [decoder(encoded, torch.tensor(cases) if decoder.combine else None) for decoder in self.decoders]
        if not all(outputs["probabilities"].isfinite().all() for outputs in results):
            raise UserError("The model's outputs are not finite. Its weights are damaged; train it again.")
        return [{name: part.numpy() for name, part in outputs.items()} for outputs in results]

    @torch.no_grad()
    def encode(self, member: int, crops: np.ndarray) -> list[Tensor]:
        """Run one member's encoder on uint8 images. A large case is cut into batches."""
        with (
            self.lock,
            explaining_memory("Use device=cpu, or free the GPU."),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16),
            true_fp32(),
        ):
            batches = [
                self.encoders[member](part.to(self.device)) for part in torch.from_numpy(crops).split(self.batch_size)
            ]
        return [torch.cat(parts).cpu() for parts in zip(*batches, strict=True)]

    def validation_predictions(self, target: int) -> Predictions | None:
        return self.decoders[target].validation_predictions()

    def _placed(self, model: Model) -> OrdinalNetwork:
        """On the CPU the network is shared with the caller; a GPU gets a copy, so that the caller's stays put."""
        network = model.network if self.device.type == "cpu" else copy.deepcopy(model.network)
        with explaining_memory("Use device=cpu, or free the GPU."):
            network.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for head in network.heads:
            head.cpu()
        return network
