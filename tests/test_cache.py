import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import noise_image
from PIL import Image

from coral_lightning import UserError
from coral_lightning.data.images.cache import open_cache, open_training_cache
from coral_lightning.data.images.preprocessing import Preprocessing, Size
from coral_lightning.runs.migrations import EARLIER_PREPROCESSING

STEPS = Preprocessing(Size.of(16), Size.of(16))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("CORAL_CACHE_DIR", str(tmp_path / "cache"))
    return [noise_image(tmp_path / f"photos/{number}.bmp", number).name for number in range(100)]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Opens the cache, compares it with the files, and says how many images it decoded, in any process."""
    log, decode = tmp_path / "decoded", Preprocessing.decode

    def counting(steps, source):
        with log.open("a") as stream:
            stream.write(".")
        return decode(steps, source)

    def call(names):
        cache = open_cache(tmp_path / "photos", names, STEPS)
        expected = [
            STEPS.resize(decode(STEPS, tmp_path / "photos" / name).image) for name in names if name not in cache.errors
        ]
        assert np.array_equal(cache.pixels[cache.slots], expected)
        return len(log.read_text())

    monkeypatch.setattr(Preprocessing, "decode", counting)
    return call


def test_runs_that_start_together_decode_each_image_once(files, check):
    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(check, [files[:30]] * 3)) == 30


def test_only_new_and_changed_images_are_decoded_and_a_running_job_keeps_its_pixels(tmp_path, files, check):
    running = open_cache(tmp_path / "photos", files[:90], STEPS).pixels
    before, edited = running.copy(), tmp_path / "photos" / files[50]
    assert check(files) == 100 and check(files[::2]) == 100
    status = edited.stat()
    os.utime(noise_image(edited, 999), ns=(status.st_atime_ns, status.st_mtime_ns))  # the same size and date
    (tmp_path / "photos" / files[0]).unlink()
    assert check(files[1:]) == 101 and np.array_equal(running, before)
    assert [check(files), check(files)] == [102, 103]  # only the missing one is tried again
    assert [file.stat().st_size for file in (tmp_path / "cache").rglob("pixels.u8")] == [99 * 16 * 16 * 3]


def test_the_cache_is_private_and_forgets_a_folder_that_is_gone(tmp_path, files, check):
    open_cache(shutil.copytree(tmp_path / "photos", tmp_path / "gone"), files, STEPS)
    shutil.rmtree(tmp_path / "gone")
    check(files)
    assert len(list((tmp_path / "cache/images").iterdir())) == 1
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (tmp_path / "cache").rglob("*"))


@pytest.mark.parametrize("name", ["pixels.u8", "index.npz"])
@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_a_damaged_cache_is_rebuilt(tmp_path, files, check, name, damage):
    check(files)
    (file,) = (tmp_path / "cache").rglob(name)
    content = file.read_bytes()
    (file.parent / ".coral-1.partial").touch()
    (file.parent / ".coral-1.partial.lock").touch()
    if damage == "remove":
        file.unlink()
    else:
        file.write_bytes(content[:900] + (b"" if damage == "cut" else b"\x55" * 9 + content[909:]))
    assert check(files) == 200 and not list(file.parent.glob("*.partial"))


def scans(root, peaks, bright_pixels=()):
    """Ramps up to each peak. The first ones also get the given numbers of pixels at 40,000."""
    root.mkdir()
    for number, peak in enumerate(peaks):
        values = np.linspace(0, peak, 64 * 64).astype(np.uint16)
        values[: bright_pixels[number] if number < len(bright_pixels) else 0] = 40_000
        Image.fromarray(values.reshape(64, 64)).save(root / f"{number}.png")
    return root, [f"{number}.png" for number in range(len(peaks))]


@pytest.mark.parametrize("bright_pixels", [[1], [3] * 10, [30]], ids=["in one file", "in every file", "a marker"])
def test_hot_pixels_do_not_darken_a_dataset(tmp_path, bright_pixels):
    root, names = scans(tmp_path / "scans", [4000] * 9 + [1000], bright_pixels)
    cache, steps, notes = open_training_cache(root, names, STEPS)
    assert steps.white_level == 4095 and "4095 is white" in notes[0] and not cache.errors
    assert cache.pixels[cache.slots[[0, -1]], -1, -1, 0].tolist() == pytest.approx([241, 60], abs=2)
    assert np.array_equal(cache.pixels[cache.slots], [steps.load(root / name) for name in names])


def test_small_bright_objects_in_several_images_set_the_level(tmp_path):
    assert open_training_cache(*scans(tmp_path / "cells", [500] * 10, [30] * 3), STEPS)[1].white_level == 65535


def test_an_earlier_run_finds_the_level_that_it_found_before(tmp_path):
    steps = replace(STEPS, **EARLIER_PREPROCESSING)
    assert open_training_cache(*scans(tmp_path / "scans", [4000] * 3, [1]), steps)[1].white_level == 65535


def test_mixed_bit_depths_are_refused_until_the_level_is_given(tmp_path):
    mixed = scans(tmp_path / "mixed", [4000, 3000, 60_000, 50_000, 45_000])
    with pytest.raises(UserError, match=r"4095 in 2 of them, such as 0.png.* 3, such as 2.png.*white_level=65535"):
        open_training_cache(*mixed, STEPS)
    assert open_training_cache(*mixed, STEPS.with_white_level(65535))[1:] == (STEPS.with_white_level(65535), [])
    gradual = scans(tmp_path / "gradual", [4000, 9000, 20_000, 50_000])
    assert open_training_cache(*gradual, STEPS)[1].white_level == 65535


def test_only_the_images_below_the_datasets_bit_depth_are_decoded_twice(tmp_path, check):
    root, names = scans(tmp_path / "scans", [4000, 4000, 1500])
    for _ in range(2):
        open_training_cache(root, names, STEPS)
        assert len((tmp_path / "decoded").read_text()) == 4
