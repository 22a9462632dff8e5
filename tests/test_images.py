import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import graded_folder, noise_image
from PIL import Image

from coral_lightning import UserError
from coral_lightning.data import cache
from coral_lightning.data.images import BadImage, Preprocessing, WhiteLevel, decode
from coral_lightning.data.prepare import prepare
from coral_lightning.settings import DatasetSettings

STEPS = Preprocessing(size=16, stored=16)
RAMP = np.tile(np.linspace(0, 1, 32), (20, 1))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "gif"), ("LA", "png"), ("RGBA", "png"), ("CMYK", "jpg"), ("RGB", "webp"), ("RGB", "tif")],
)
def test_modes_and_formats_give_the_same_picture(tmp_path, mode, suffix):
    Image.fromarray((255 * RAMP).astype(np.uint8)).convert(mode).save(tmp_path / f"a.{suffix}")
    assert np.abs(np.asarray(decode(tmp_path / f"a.{suffix}").image) - 255 * RAMP[..., None]).max() < 8


@pytest.mark.parametrize(("white", "dtype"), [(65535, "<u2"), (4095, "<u2"), (4095, ">u2"), (1, "f4")])
def test_deep_greyscale_keeps_its_contrast(tmp_path, white, dtype):
    Image.fromarray((white * RAMP).astype(dtype)).save(tmp_path / "a.tif")
    assert np.abs(np.asarray(decode(tmp_path / "a.tif").image)[..., 0] - 255 * RAMP).max() <= 1


@pytest.mark.parametrize(
    ("peaks", "brightest"), [((4000, 8000), (125, 249)), ((500, 1000), (125, 249)), ((4095, 65535), (255, 255))]
)
def test_one_dataset_shares_one_white_level_unless_it_mixes_depths(tmp_path, peaks, brightest):
    for label, peak in enumerate(peaks):
        (tmp_path / str(label)).mkdir()
        for number in range(4):
            pixels = np.zeros((16, 16), np.uint16)
            pixels[number] = peak
            Image.fromarray(pixels).save(tmp_path / f"{label}/{number}.png")
    data = prepare(DatasetSettings("folder", str(tmp_path)), 16)
    assert (data.pixels[0].max(), data.pixels[-1].max()) == brightest
    assert np.array_equal(data.preprocessing.load(tmp_path / "0/0.png")[0], data.pixels[0])


def test_a_16_bit_image_is_not_clipped_by_a_12_bit_model():
    image = decode((65535 * RAMP).astype(np.uint16), WhiteLevel(4095)).image
    assert np.abs(np.asarray(image)[..., 0] - 255 * RAMP).max() <= 1


def test_a_marker_does_not_darken_a_12_bit_image_and_a_users_white_level_holds():
    marked = (4095 * RAMP).astype(np.uint16)
    marked[0, -1] = 65535
    assert np.abs(np.asarray(decode(marked).image)[..., 0] - 255 * RAMP).max() <= 1
    assert np.median(decode(marked, WhiteLevel(100, is_fixed=True)).image) == 255


def test_exif_rotation_and_transparency(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray((255 * RAMP).astype(np.uint8)).save(tmp_path / "a.jpg", exif=exif)
    upright = np.asarray(decode(tmp_path / "a.jpg").image)
    assert upright.shape == (32, 20, 3) and upright[0].mean() < 10 < upright[-1].mean()
    assert np.asarray(decode(Image.new("RGBA", (4, 4))).image).min() == 255


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (20, 700)])
def test_any_shape(size):
    assert STEPS.load(Image.new("RGB", size))[0].shape == (16, 16, 3)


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
        prepare(DatasetSettings("folder", str(root)), 16)
    assert all(name in str(refusal.value) for name in bad)
    data = prepare(DatasetSettings("folder", str(root), skip_bad=True), 16)
    assert set(data.skipped) == set(bad) and len(data.table) == 24 and data.scale.ranks == (1, 2)
    assert all(data.pixels[slot].any() for slot in data.table["slot"])


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("CORAL_CACHE_DIR", str(tmp_path / "cache"))
    return [noise_image(tmp_path / f"{number}.bmp", number).name for number in range(100)]


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], cache._build
    monkeypatch.setattr(cache, "_build", lambda *arguments: (calls.append(1), build(*arguments)))
    return calls


def assert_cache_is_right(root, files):
    assert np.array_equal(cache.open_cache(root, files, STEPS).pixels, [STEPS.load(root / name)[0] for name in files])


def test_runs_that_start_together_build_the_cache_once(tmp_path, files, builds):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_cache_is_right, [tmp_path] * 3, [files[:30]] * 3))
    assert len(builds) == 1


def test_the_cache_notices_an_edit_that_keeps_size_and_date(tmp_path, files, builds):
    cache.open_cache(tmp_path, files, STEPS)
    before = (tmp_path / files[50]).stat()
    os.utime(noise_image(tmp_path / files[50], 999), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_cache_is_right(tmp_path, files)
    assert len(builds) == 2


@pytest.mark.parametrize("name", ["pixels.u8", "index.npz"])
@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_a_damaged_cache_is_rebuilt(tmp_path, files, name, damage):
    cache.open_cache(tmp_path, files, STEPS)
    (file,) = (tmp_path / "cache").rglob(name)
    content = file.read_bytes()
    (file.parent / ".pixels.u8.1.partial").touch()
    if damage == "remove":
        file.unlink()
    else:
        file.write_bytes(content[:900] + (b"" if damage == "cut" else b"\x55" * 9 + content[909:]))
    assert_cache_is_right(tmp_path, files)
    assert not list(file.parent.glob("*.partial"))
