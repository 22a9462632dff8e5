"""DICOM files, through pydicom. Of their tags only a digest of the patient's id leaves this module."""

from typing import IO

import numpy as np
import pydicom
from PIL import Image
from pydicom import pixels

from coral_lightning.data.images.depth import Deep
from coral_lightning.data.read.names import is_placeholder
from coral_lightning.errors import BadImage
from coral_lightning.system.digests import digest

_FAR = 10**9
_AIR = 1024  # Hounsfield units below water, where a CT scanner's 12 bits begin


def read_dicom(stream: IO[bytes]) -> tuple[Image.Image | Deep, int]:
    """The first frame as a viewer would show it, and the patient's digest or 0."""
    dataset = pydicom.dcmread(stream, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    patient = str(dataset.get("PatientID") or "").strip()
    picture = _picture(dataset, pixels.pixel_array(dataset, index=0))
    return picture, 0 if is_placeholder(patient) else digest(patient.encode())


def _picture(dataset: pydicom.Dataset, stored: np.ndarray) -> Image.Image | Deep:
    bits, kind = dataset.get("BitsStored", 32), dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, dataset)[..., :3]
        bits = dataset.RedPaletteColorLookupTableDescriptor[2]
    if stored.ndim == 3:
        return Image.fromarray((stored >> max(0, bits - 8)).astype(np.uint8))
    is_inverted = kind == "MONOCHROME1"
    values = pixels.apply_modality_lut(stored, dataset)
    if dataset.get("VOILUTSequence") or dataset.get("WindowWidth"):
        values = np.rint(values).astype(np.int64) if dataset.get("VOILUTSequence") else values
        with np.errstate(over="ignore"):
            black, white = pixels.apply_voi_lut(np.array([-_FAR, _FAR]), dataset).astype(float)
            shown = (pixels.apply_voi_lut(values, dataset) - black) / (white - black)
        return Deep(shown.clip(0, 1), is_inverted, declared_white=1.0)
    if dataset.get("Modality") == "CT":
        return Deep((values + _AIR).clip(min=0), is_inverted, declared_white=4095.0)
    if (stored < 0).mean() > 0.01:
        raise BadImage("holds negative values and has no window; set WindowCenter and WindowWidth")
    if bits < 16 and "ModalityLUTSequence" not in dataset:  # the whole range is shown, so a rescale changes nothing
        return Deep(stored.clip(min=0), is_inverted, declared_white=2.0 ** (bits - dataset.PixelRepresentation) - 1)
    # A header's 16 bits may hold any depth, so that is left to the dataset's white level.
    return Deep((values - min(0, float(dataset.get("RescaleIntercept") or 0))).clip(min=0), is_inverted)
