"""Against known ramps, the sample files that pydicom installs, and DCMTK."""

import shutil
import subprocess
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from helpers import rows_of
from PIL import Image

from coral_lightning.data.images.decoding import Rendering, decode
from coral_lightning.errors import BadImage
from coral_lightning.runs.migrations import EARLIER_PREPROCESSING

pydicom = pytest.importorskip("pydicom")
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
RAMP = np.tile(np.linspace(0, 1, 64), (64, 1))
EARLIER = Rendering(**EARLIER_PREPROCESSING)


def shown(dataset, folder, *rendering):
    dataset.save_as(folder / "IM0001")  # no extension, as on a hospital's disc
    return np.asarray(decode(folder / "IM0001", *rendering).image, float)


def test_the_rescale_and_the_window_apply_and_monochrome1_is_inverted(tmp_path):
    scan = pydicom.dcmread(SAMPLES / "CT_small.dcm")
    scan.WindowCenter, scan.WindowWidth = 40, 400
    units = scan.pixel_array * float(scan.RescaleSlope) + float(scan.RescaleIntercept)
    expected = 255 * ((units - 39.5) / 399 + 0.5).clip(0, 1)
    assert np.abs(shown(scan, tmp_path) - expected).max() <= 1
    scan.PhotometricInterpretation = "MONOCHROME1"
    assert np.abs(shown(scan, tmp_path) - (255 - expected)).max() <= 1


@pytest.mark.parametrize(
    "name",
    [
        "CT_small",
        "MR_small",
        "MR_small_bigendian",
        "MR_small_RLE",
        "SC_rgb_small_odd",
        "SC_rgb_jpeg_dcmtk",
        "examples_palette",
    ],
)
def test_samples_look_as_pydicom_reads_them(name):
    dataset = pydicom.dcmread(SAMPLES / f"{name}.dcm")
    expected = dataset.pixel_array
    if "palette" in name:
        expected = pydicom.pixels.apply_color_lut(expected, dataset)
    image = np.asarray(decode(SAMPLES / f"{name}.dcm", Rendering(white_level=4095)).image)
    assert np.corrcoef(image.ravel(), expected.ravel())[0, 1] > 0.98 and np.ptp(image) > 100


def item(**tags):
    made = pydicom.Dataset()
    made.update(tags)
    return made


def scan_of(stored, bits=12, kind="MONOCHROME2", **tags):
    scan = item(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage)
    scan.set_pixel_data(np.rint(stored).astype("i2" if stored.min() < 0 else "u1" if bits == 8 else "u2"), kind, bits)
    scan.update(tags)
    scan.preamble = bytes(128)
    return scan


def table(values, first=0, bits=16, dtype="<u2"):
    entry = pydicom.Dataset()
    entry.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(values) % 65536, first, bits])
    entry.add_new("LUTData", "OW", np.rint(values).astype(dtype).tobytes())
    return [entry]


WINDOW = item(FrameVOILUTSequence=[item(WindowCenter=200, WindowWidth=400)])
RESCALE = item(PixelValueTransformationSequence=[item(RescaleSlope=2, RescaleIntercept=-2000)])
RAMPS = {
    "65,536 entries": scan_of(65535 * RAMP, 16, VOILUTSequence=table(np.arange(65536))),
    "8-bit table": scan_of(4095 * RAMP, VOILUTSequence=table(np.linspace(0, 255, 4096), bits=8)),
    "packed table": scan_of(4095 * RAMP, VOILUTSequence=table(np.linspace(0, 255, 4096), bits=8, dtype="u1")),
    "12 bits stated as 16": scan_of(4095 * RAMP, VOILUTSequence=table(np.arange(4096))),
    "descending table": scan_of(4095 * (1 - RAMP), VOILUTSequence=table(np.linspace(65535, 0, 4096))),
    "signed modality table": scan_of(
        60000 * RAMP - 30000, 16, ModalityLUTSequence=table(np.linspace(0, 4095, 60001), -30000, 12)
    ),
    "empty centre": scan_of(4095 * RAMP, WindowCenter=None, WindowWidth=4096),
    "empty slope": scan_of(4095 * RAMP, RescaleSlope=None, RescaleIntercept=None),
    "empty function and table": scan_of(
        400 * RAMP, WindowCenter=200, WindowWidth=400, VOILUTFunction="", VOILUTSequence=[item()]
    ),
    "functional groups": scan_of(
        1000 + 200 * RAMP, SharedFunctionalGroupsSequence=[RESCALE], PerFrameFunctionalGroupsSequence=[WINDOW]
    ),
    "inverse presentation": scan_of(4095 * (1 - RAMP), PresentationLUTShape="INVERSE"),
    "inverted once": scan_of(4095 * (1 - RAMP), kind="MONOCHROME1", PresentationLUTShape="INVERSE"),
    "negative slope": scan_of(4095 * (1 - RAMP), RescaleSlope=-1, RescaleIntercept=4095),
    "screenshot of a CT": scan_of(255 * RAMP, 8, Modality="CT"),
    "12-bit colour in 16": scan_of(np.dstack([4095 * RAMP] * 3), 16, "RGB"),
}


@pytest.mark.parametrize("name", RAMPS)
def test_a_ramp_runs_from_black_to_white(tmp_path, name):
    picture = np.atleast_3d(shown(RAMPS[name], tmp_path, Rendering(white_level=4095)))
    assert np.abs(picture - 255 * RAMP[..., None]).max() <= 1.5


def test_an_earlier_model_keeps_the_picture_that_it_got_and_reads_what_it_could_not(tmp_path):
    assert np.abs(shown(RAMPS["descending table"], tmp_path, EARLIER) - 255 * (1 - RAMP)).max() <= 1
    assert np.abs(shown(RAMPS["functional groups"], tmp_path, EARLIER) - (1000 + 200 * RAMP) * 255 / 4095).max() <= 1
    assert np.abs(shown(RAMPS["empty slope"], tmp_path, EARLIER) - 255 * RAMP).max() <= 1


@pytest.mark.parametrize(("value", "kind"), [(-2000, "MONOCHROME2"), (60000, "MONOCHROME2"), (60000, "MONOCHROME1")])
def test_padding_is_black_and_says_nothing_about_the_bit_depth(tmp_path, value, kind):
    stored, expected = 4095 * RAMP, 255 * (RAMP if kind == "MONOCHROME2" else 1 - RAMP)
    stored[:10], stored[10:20], expected[:20] = value, value + 5, 0
    scan = scan_of(stored, 16, kind)
    for tag, limit in (("PixelPaddingValue", value), ("PixelPaddingRangeLimit", value + 5)):
        scan.add_new(tag, "SS" if value < 0 else "US", limit)
    assert np.abs(shown(scan, tmp_path, Rendering(white_level=4095)) - expected).max() <= 1


@pytest.mark.parametrize("syntax", ["JPEGLosslessSV1", "JPEGLSLossless", "JPEGExtended12Bit"])
def test_compressed_files_are_decoded_and_truncated_ones_refused(tmp_path, syntax):
    scan = scan_of(4095 * RAMP)
    if syntax == "JPEGLSLossless":
        frame = imagecodecs.jpegls_encode(scan.pixel_array)
    else:
        frame = imagecodecs.jpeg8_encode(scan.pixel_array, 100, lossless="Lossless" in syntax, bitspersample=12)
    scan.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    scan.PixelData = pydicom.encaps.encapsulate([frame])
    assert np.abs(shown(scan, tmp_path) - 255 * RAMP).max() <= 1
    scan.PixelData = pydicom.encaps.encapsulate([frame[:-20]])
    with pytest.raises(BadImage, match="truncated"):
        shown(scan, tmp_path)


@pytest.mark.skipif(not shutil.which("dcmj2pnm"), reason="needs DCMTK")
@pytest.mark.parametrize("compress", ["dcmcjpeg", "dcmcjpls", "dcmcjpls +in"])
@pytest.mark.parametrize("name", ["MR_small", "examples_rgb_color", "signed"])
def test_what_dcmtk_compresses_looks_as_dcmtk_shows_it(tmp_path, name, compress):
    original = SAMPLES / f"{name}.dcm"
    if name == "signed":
        original = tmp_path / "signed.dcm"
        scan_of(2000 * RAMP - 1000, WindowCenter=0, WindowWidth=2000).save_as(original, enforce_file_format=True)
    window = [] if "rgb" in name else ["+Wi", "1"]
    subprocess.run([*compress.split(), original, tmp_path / "a.dcm"], check=True)
    subprocess.run(["dcmj2pnm", *window, original, tmp_path / "a.pnm"], check=True)
    assert np.abs(np.asarray(decode(tmp_path / "a.dcm").image, int) - Image.open(tmp_path / "a.pnm")).max() <= 1


def test_a_file_with_neither_preamble_nor_extension_is_read_and_a_report_is_named(tmp_path):
    scan = scan_of(4095 * RAMP)
    del scan.file_meta
    scan.preamble = None
    scan.save_as(tmp_path / "IM1", implicit_vr=True)
    assert np.abs(np.asarray(decode(tmp_path / "IM1").image) - 255 * RAMP).max() <= 1
    with pytest.raises(BadImage, match="holds no image"):
        decode(SAMPLES / "reportsi.dcm")


def test_the_patient_is_the_group_and_is_written_nowhere(train, tmp_path):
    scan, random = pydicom.dcmread(SAMPLES / "MR_small.dcm"), np.random.default_rng(0)
    for number in range(36):
        scan.PatientID, scan.PixelData = (
            f"SECRET{number // 3}",
            random.integers(1500, size=(64, 64), dtype="<i2").tobytes(),
        )
        (tmp_path / f"scans/{number % 2}").mkdir(parents=True, exist_ok=True)
        scan.save_as(tmp_path / f"scans/{number % 2}/IM{number}")
    run = train("trainer.max_steps=1", data="scans")
    rows = rows_of(run / "splits.csv")
    assert len({(row["group"], row["split"], int(row["path"][4:]) // 3) for row in rows}) == 12
    assert all(row["group"] for row in rows)
    assert not any(b"secret" in file.read_bytes().lower() for file in run.rglob("*.*"))
