"""DICOM files, through pydicom. Of their tags, only the colour profile and a digest of the patient's id are kept."""

from contextlib import suppress
from typing import IO

import numpy as np
import pydicom
from PIL import Image
from pydicom import Dataset, pixels

from coral_lightning.data.images import dicom_codecs
from coral_lightning.data.images.bit_depth import HighBitDepth, white_level_for
from coral_lightning.data.images.formats import MAX_PIXELS, Picture
from coral_lightning.data.read.names import is_placeholder
from coral_lightning.errors import BadImage
from coral_lightning.system.digests import digest

_FAR = 10**9  # beyond either end of any window
_AIR = 1024  # Hounsfield units below water, where a CT scanner's 12 bits begin
_DISPLAY_TAGS = (
    *("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    *("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence"),
)

dicom_codecs.register()


def read_dicom(stream: IO[bytes], as_displayed: bool) -> tuple[Picture, bytes | None, int]:
    """The first frame, its ICC profile if it has one, and the patient's digest or 0."""
    dataset = pydicom.dcmread(stream, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    if "Rows" not in dataset or not any(f"{kind}PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
        raise BadImage("a DICOM file that holds no image, such as a report, or one that is truncated")
    if dataset.Rows * dataset.Columns > MAX_PIXELS:
        raise Image.DecompressionBombError
    stored, picture = pixels.pixel_array(dataset, index=0), None
    if not as_displayed:
        with suppress(Exception):  # no model has learned from a file on which this fails
            picture = _plain(dataset, stored)
    name = str(dataset.get("PatientID") or "").strip()
    patient = 0 if is_placeholder(name) else digest(name.encode())
    return picture or _as_displayed(dataset, stored), dataset.get("ICCProfile"), patient


def _as_displayed(dataset: Dataset, stored: np.ndarray) -> Picture:
    """Follows the standard's steps: the modality's table or rescale, the table or window of interest, the polarity."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, dataset)[..., :3]
        # Tables that claim 16 bits often hold 8.
        return Image.fromarray((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8))
    if stored.ndim == 3:
        return HighBitDepth(stored) if dataset.BitsStored == 16 else _plain(dataset, stored)
    _gather_display_tags(dataset)
    padding = _padding(dataset, stored)
    if padding is not None:  # its value must not count in finding the bit depth
        stored = np.where(padding, 0, stored)
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    values, table_white = stored, None
    if "ModalityLUTSequence" in dataset:
        values, table_white = _look_up(stored, dataset, "ModalityLUTSequence")
    elif "RescaleSlope" in dataset:
        values = stored * float(dataset.RescaleSlope) + float(dataset.get("RescaleIntercept", 0))

    if "VOILUTSequence" in dataset:
        values, table_white = _look_up(values, dataset, "VOILUTSequence")
        picture = HighBitDepth(values, declared_white=table_white)
    elif "WindowCenter" in dataset and dataset.get("WindowWidth"):
        picture = _through_window(dataset, values)
    elif table_white:
        picture = HighBitDepth(values, declared_white=table_white)
    elif dataset.get("Modality") == "CT" and dataset.BitsStored > 8:  # with 8 bits it is a screenshot
        picture = _hounsfield_range(values)
    elif dataset.get("RescaleSlope", 1) < 0:
        picture, is_inverted = _stored_range(dataset, stored, stored), not is_inverted
    else:
        picture = _stored_range(dataset, stored, values)
    return picture._replace(is_inverted=is_inverted, padding=padding)


def _plain(dataset: Dataset, stored: np.ndarray) -> Picture:
    """Takes the tags at the top of the file as they are, and stretches a lookup table between its two ends."""
    bits, kind = dataset.get("BitsStored", 32), dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, dataset)[..., :3]
        bits = dataset.RedPaletteColorLookupTableDescriptor[2]
    if stored.ndim == 3:
        return Image.fromarray((stored >> max(0, bits - 8)).astype(np.uint8))
    values = pixels.apply_modality_lut(stored, dataset)
    if dataset.get("VOILUTSequence") or dataset.get("WindowWidth"):
        values = np.rint(values).astype(np.int64) if dataset.get("VOILUTSequence") else values
        picture = _through_window(dataset, values)
    else:
        picture = (
            _hounsfield_range(values) if dataset.get("Modality") == "CT" else _stored_range(dataset, stored, values)
        )
    picture.brightness(ignore_hot_pixels=False)  # refuses values that are not finite
    return picture._replace(is_inverted=kind == "MONOCHROME1")


def _gather_display_tags(dataset: Dataset) -> None:
    """Copies the first frame's tags up from the functional groups, and drops the empty ones."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            dataset.update(_first_item(_first_item(dataset, groups), macro))
    for name in _DISPLAY_TAGS:
        if name in dataset:
            is_empty = not _first_item(dataset, name).get("LUTData") if "Sequence" in name else dataset[name].is_empty
            if is_empty:
                del dataset[name]
    dataset.setdefault("BitsStored", 32)  # images of floats lack these two
    dataset.setdefault("PixelRepresentation", 0)


def _first_item(dataset: Dataset, sequence: str) -> Dataset:
    return (dataset.get(sequence) or [Dataset()])[0]


def _padding(dataset: Dataset, stored: np.ndarray) -> np.ndarray | None:
    """The pixels that only fill the rectangle around the scanned area."""
    ends = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if ends[0] is None:
        return None
    limits = np.array([end for end in ends if end is not None]).astype(stored.dtype)  # files mistake the tags' sign
    return (limits.min() <= stored) & (stored <= limits.max())


def _look_up(values: np.ndarray, dataset: Dataset, sequence: str) -> tuple[np.ndarray, float]:
    """The table's output, and its white. pydicom's own functions overflow on large tables and on signed values."""
    item = _first_item(dataset, sequence)
    entries, first, bits = item.LUTDescriptor
    entries, table = entries % 2**16 or 2**16, item.LUTData
    if isinstance(table, bytes):
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        table = np.frombuffer(table, f"{order}u2")
    table = np.array(table, "<u2", ndmin=1)
    if bits == 8 and len(table) < entries:  # two entries in each word
        table = table.view(np.uint8)
    if first >= 2**15 and values.max() < 2**15:  # a negative number that was written as unsigned
        first -= 2**16
    # Some files state a bit depth that their table exceeds, or state 16 bits for a table of 12.
    used_white = white_level_for(float(table.max()))
    white = 2.0**bits - 1 if 2**bits / 16 < used_white < 2**bits else used_white
    return table[(np.rint(values).astype(np.int64) - first).clip(0, entries - 1)], white


def _through_window(dataset: Dataset, values: np.ndarray) -> HighBitDepth:
    with np.errstate(all="ignore"):
        black, white = pixels.apply_voi_lut(np.array([-_FAR, _FAR]), dataset).astype(float)
        shown = (pixels.apply_voi_lut(values, dataset) - black) / (white - black)
    return HighBitDepth(shown.clip(0, 1), declared_white=1.0)


def _hounsfield_range(values: np.ndarray) -> HighBitDepth:
    return HighBitDepth((values + _AIR).clip(min=0), declared_white=4095.0)


def _stored_range(dataset: Dataset, stored: np.ndarray, values: np.ndarray) -> HighBitDepth:
    if (stored < -0.05 * stored.max()).mean() > 0.01:  # lossy compression leaves values a little below zero
        raise BadImage("holds negative values and has no window; set WindowCenter and WindowWidth")
    bits = dataset.get("BitsStored", 32)
    if bits < 16 and "ModalityLUTSequence" not in dataset:  # the whole range is shown, so a rescale changes nothing
        return HighBitDepth(stored.clip(min=0), declared_white=2.0 ** (bits - dataset.PixelRepresentation) - 1)
    # A header's 16 bits may hold any bit depth, so that is left to the dataset's white level.
    return HighBitDepth((values - min(0, float(dataset.get("RescaleIntercept") or 0))).clip(min=0))
