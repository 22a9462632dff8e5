"""Opening a trained model, from checkpoints or from an ONNX file. Imports no torch unless a checkpoint is opened."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from coral_lightning.errors import UserError, require_choice, require_extra
from coral_lightning.inference.backend import Backend
from coral_lightning.inference.predictor import Predictor
from coral_lightning.plugins import import_plugins

ModelPath = str | os.PathLike[str]


def load(
    model: ModelPath | Sequence[ModelPath],
    device: str = "auto",
    precision: str = "fp32",
    flip: bool = False,
    decoding: str | None = None,
    intervals: str = "overall",
    white_level: float | None = None,
    plugins: Iterable[str] = (),
) -> Predictor:
    """Open a trained model for prediction.

    Args:
        model: A run directory, a checkpoint or an ONNX file. A list of run directories or checkpoints is an ensemble.
        device: "auto", "cpu", or a GPU such as "cuda:1".
        precision: "fp32", "bf16", or "auto" for bf16 where the hardware has it.
        flip: Whether to average with the mirrored image. Use it only if a mirror does not change the label.
        decoding: "head" for the head's own rule, or "least_cost". The default is as in training.
        intervals: "overall", or "per_rank" to cover rare ranks as often as common ones.
        white_level: The value that counts as white in images of more than 8 bits. The default is the model's.
        plugins: Modules to import first, if the model uses your own head or backbone.

    Returns:
        A `Predictor`, whose methods `predict` and `stream` label images.

    Raises:
        UserError: If the model cannot be opened. The message says what to do.

    Example:
        >>> import numpy as np
        >>> from coral_lightning import fit, load
        >>> run = fit("experiment=smoke")  # doctest: +ELLIPSIS
        <BLANKLINE>
        Test, 60 images ...
        >>> predictor = load(run.path, device="cpu")
        >>> list(predictor.predict(np.zeros((64, 64, 3), np.uint8)))
        ['path', 'prediction', 'lower', 'upper', 'error', 'unfamiliar', 'expected_error']
    """
    paths = [Path(path).expanduser() for path in ([model] if isinstance(model, str | os.PathLike) else model)]
    if not paths:
        raise UserError("Give at least one model.")
    import_plugins(plugins)
    is_onnx = any(path.suffix.lower() == ".onnx" for path in paths)
    backend = (_open_onnx if is_onnx else _open_checkpoints)(paths, device, precision, flip, decoding)
    return Predictor(backend, intervals, white_level)


def _open_checkpoints(paths: list[Path], device: str, precision: str, flip: bool, decoding: str | None) -> Backend:
    from coral_lightning.inference.torch_backend import TorchBackend
    from coral_lightning.runs.checkpoint import load_model

    models = list(map(load_model, paths))
    if decoding:
        models = [replace(model, spec=model.spec.with_targets(decoding=decoding)) for model in models]
    return TorchBackend(models, device, precision, flip)


def _open_onnx(paths: list[Path], device: str, precision: str, flip: bool, decoding: str | None) -> Backend:
    if len(paths) > 1:
        raise UserError("An ONNX file cannot join an ensemble. Export the ensemble instead: export 'model=[a,b]'.")
    require_extra("export", "onnxruntime")
    from coral_lightning.inference.onnx_backend import OnnxBackend

    require_choice("device", device, ["auto", "cpu"])
    backend = OnnxBackend(paths[0])
    if precision == "bf16" or flip > backend.flip or decoding not in (None, backend.description.targets[0].decoding):
        raise UserError("In an ONNX file, precision, flip and decoding are fixed. Give them to export instead.")
    return backend
