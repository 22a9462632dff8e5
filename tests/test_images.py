import struct
import zlib

import numpy as np
import pytest
from helpers import graded_folder, noise_image, prepared
from PIL import Image

from coral_lightning import UserError, load
from coral_lightning.data.images.decoding import decode
from coral_lightning.data.images.depth import WhiteLevel
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.errors import BadImage

STEPS = Preprocessing(size=16, stored=16)
RAMP = np.tile(np.linspace(0, 1, 32), (20, 1))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "gif"), ("LA", "png"), ("RGBA", "png"), ("CMYK", "jpg"), ("RGB", "webp"), ("RGB", "tif")],
)
def test_modes_and_formats_give_the_same_picture(tmp_path, mode, suffix):
    Image.fromarray((255 * RAMP).astype(np.uint8)).convert(mode).save(tmp_path / f"a.{suffix}")
    assert np.abs(np.asarray(decode(tmp_path / f"a.{suffix}").image.convert("RGB")) - 255 * RAMP[..., None]).max() < 8


def is_ramp(source, white=None):
    image = decode(source, WhiteLevel(white)).image.convert("L")
    return np.abs(np.asarray(image) - 255 * RAMP).max() <= 1.01


@pytest.mark.parametrize(
    ("white", "dtype", "level"),
    [(65535, "<u2", None), (4095, "<u2", 4095), (4095, ">u2", 4095), (1, "f4", None), (1, "f4", 65535)],
)
def test_deep_greyscale_keeps_its_contrast(tmp_path, white, dtype, level):
    Image.fromarray((white * RAMP).astype(dtype)).save(tmp_path / "a.tif")
    assert is_ramp(tmp_path / "a.tif", level)


@pytest.mark.parametrize(
    ("peaks", "white", "brightest"),
    [((4000, 8000), 8191, (125, 249)), ((500, 1000), 1023, (125, 249)), ((4095, 60000), 65535, (16, 233))],
)
def test_one_dataset_has_one_white_level(tmp_path, peaks, white, brightest):
    for label, peak in enumerate(peaks):
        (tmp_path / str(label)).mkdir()
        for number in range(4):
            pixels = np.zeros((16, 16), np.uint16)
            pixels[number] = peak
            Image.fromarray(pixels).save(tmp_path / f"{label}/{number}.png")
    data = prepared("folder", tmp_path)
    pixels = data.pixels[data.table["slot"]]
    assert (pixels[0].max(), pixels[-1].max()) == brightest and data.preprocessing.white_level == white
    assert np.array_equal(data.preprocessing.load(tmp_path / "0/0.png"), pixels[0])


@pytest.mark.parametrize(("peak", "level"), [(1023, None), (16383, None), (16383, 4095)])
def test_a_depth_that_the_model_cannot_know_is_never_guessed(peak, level):
    with pytest.raises(BadImage, match=f"white_level={peak}"):
        decode((peak * RAMP).astype(np.uint16), WhiteLevel(level))


def test_a_prediction_takes_a_white_level(trained):
    eight_bit, deep = (255 * RAMP).round().astype(np.uint8), (1023 * RAMP).round().astype(np.uint16)
    assert "white_level" in load(trained).predict(deep)["error"][0]
    assert load(trained, white_level=1023).predict([eight_bit, deep])["prediction"].nunique() == 1


def test_stray_bright_pixels_do_not_darken_an_image_and_a_users_white_level_holds(tmp_path):
    marked, floats = (4095 * RAMP).astype(np.uint16), RAMP.astype(np.float32)
    marked[0, -1], floats[0, -1] = 65535, 1.02
    assert is_ramp(marked, 4095) and decode(marked, WhiteLevel(4095)).peak == 4095 and is_ramp(Image.fromarray(floats))
    assert np.median(decode(marked, WhiteLevel(100, is_fixed=True)).image) == 255


def test_a_deep_tiff_in_which_zero_is_white(tmp_path):
    Image.fromarray((65535 * (1 - RAMP)).astype(np.uint16)).save(tmp_path / "a.tif")
    tag = struct.pack("<HHI", 262, 3, 1)
    assert is_ramp((tmp_path / "a.tif").read_bytes().replace(tag + b"\1", tag + b"\0"))


@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_colour_honours_the_level(white):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + (white * row).repeat(3).round().astype(">u2").tobytes() for row in RAMP)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 32, 20, 16, 2, 0, 0, 0))
    assert is_ramp(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""), white)


def test_heic(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 48), (200, 50, 0))).save(tmp_path / "a.heic")
    assert np.abs(np.asarray(decode(tmp_path / "a.heic").image) - [200, 50, 0]).max() < 6


def test_exif_rotation_and_transparency(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray((255 * RAMP).astype(np.uint8)).save(tmp_path / "a.jpg", exif=exif)
    upright = np.asarray(decode(tmp_path / "a.jpg").image)
    assert upright.shape == (32, 20) and upright[0].mean() < 10 < upright[-1].mean()
    assert np.asarray(decode(Image.new("RGBA", (4, 4))).image).min() == 255


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (20, 700)])
def test_any_shape(size):
    assert STEPS.load(Image.new("RGB", size)).shape == (16, 16, 3)


@pytest.mark.parametrize("side", [11_500, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    file = noise_image(tmp_path / "a.png", 0)
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    with pytest.raises(BadImage, match="120 megapixels"):
        decode(file)


def test_bad_images_are_listed_together_or_skipped_and_clutter_is_ignored(tmp_path):
    root = graded_folder(tmp_path, [1, 2])
    for name in (".DS_Store", "1/._x.jpg", "1/Thumbs.db", "__MACOSX/1/x.jpg", ".ipynb_checkpoints/x.png", "notes.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"clutter")
    whole = noise_image(root / "1/cut.jpg", 0, (64, 64)).read_bytes()
    bad = {"1/cut.jpg": whole[: len(whole) // 2], "1/empty.png": b"", "9/scan.dcm": b"DICM", "2/phone.HEIC": b"ftyp"}
    for name, content in bad.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)
    with pytest.raises(UserError, match=r"(?s)4 of 28.*skip_bad=true") as refusal:
        prepared("folder", str(root))
    assert all(name in str(refusal.value) for name in bad)
    data = prepared("folder", str(root), skip_bad=True)
    assert set(data.skipped) == set(bad) and len(data.table) == 24 and data.scale.ranks == (1, 2)
    assert all(data.pixels[slot].any() for slot in data.table["slot"])
