"""Against the sample files that pydicom installs."""

from pathlib import Path

import numpy as np
import pytest
from helpers import rows_of

from coral_lightning.data.images.decoding import decode
from coral_lightning.data.images.depth import WhiteLevel

pydicom = pytest.importorskip("pydicom")
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def shown(dataset, folder):
    dataset.save_as(folder / "IM0001")  # no extension, as on a hospital's disc
    return np.asarray(decode(folder / "IM0001").image, float)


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
    image = np.asarray(decode(SAMPLES / f"{name}.dcm", WhiteLevel(4095)).image)
    assert np.corrcoef(image.ravel(), expected.ravel())[0, 1] > 0.98 and np.ptp(image) > 100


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
