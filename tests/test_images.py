import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from helpers import ROOT, graded_folder, noise_image, prepared
from PIL import Image, ImageCms

from coral_lightning import UserError, load
from coral_lightning.data.images.colour import display_p3_profile
from coral_lightning.data.images.decoding import Rendering, decode
from coral_lightning.data.images.preprocessing import Preprocessing, Size
from coral_lightning.errors import BadImage
from coral_lightning.inference.inputs import expand
from coral_lightning.runs.migrations import EARLIER_PREPROCESSING

STEPS = Preprocessing(Size.of(16), Size.of(16))
EARLIER = replace(STEPS, **EARLIER_PREPROCESSING)
RAMP = np.tile(np.linspace(0, 1, 32), (20, 1))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "gif"), ("LA", "png"), ("RGBA", "png"), ("CMYK", "jpg"), ("RGB", "webp"), ("RGB", "tif")],
)
def test_modes_and_formats_give_the_same_picture(tmp_path, mode, suffix):
    Image.fromarray((255 * RAMP).astype(np.uint8)).convert(mode).save(tmp_path / f"a.{suffix}")
    assert np.abs(np.asarray(decode(tmp_path / f"a.{suffix}").image.convert("RGB")) - 255 * RAMP[..., None]).max() < 8


def is_ramp(source, white=None):
    image = decode(source, Rendering(white_level=white)).image.convert("L")
    return np.abs(np.asarray(image) - 255 * RAMP).max() <= 1.01


@pytest.mark.parametrize(
    ("white", "dtype", "level"),
    [(65535, "<u2", None), (4095, "<u2", 4095), (4095, ">u2", 4095), (1, "f4", None), (1, "f4", 65535)],
)
def test_high_bit_depth_greyscale_keeps_its_contrast(tmp_path, white, dtype, level):
    Image.fromarray((white * RAMP).astype(dtype)).save(tmp_path / "a.tif")
    assert is_ramp(tmp_path / "a.tif", level)


@pytest.mark.parametrize(
    ("peaks", "white", "brightest"),
    [((4000, 8000), 8191, (125, 249)), ((500, 1000), 1023, (125, 249)), ((1500, 60000), 65535, (6, 233))],
)
def test_one_dataset_has_one_white_level(tmp_path, peaks, white, brightest):
    for label, peak in enumerate(peaks):
        (tmp_path / str(label)).mkdir()
        for number in range(4):
            pixels = np.zeros((16, 16), np.uint16)
            pixels[number] = peak
            Image.fromarray(pixels).save(tmp_path / f"{label}/{number}.png")
    data = prepared("folder", tmp_path)
    pixels = data.images.crops(np.arange(len(data)))
    assert (pixels[0].max(), pixels[-1].max()) == brightest and data.images.preprocessing.white_level == white
    assert np.array_equal(data.images.preprocessing.load(tmp_path / "0/0.png"), pixels[0])


@pytest.mark.parametrize(("peak", "level"), [(1023, None), (16383, None), (16383, 4095)])
def test_a_bit_depth_that_the_model_cannot_know_is_never_guessed(peak, level):
    with pytest.raises(BadImage, match=f"white_level={peak}"):
        decode((peak * RAMP).astype(np.uint16), Rendering(white_level=level))


def test_a_prediction_takes_a_white_level(trained):
    eight_bit, ten_bit = (255 * RAMP).round().astype(np.uint8), (1023 * RAMP).round().astype(np.uint16)
    assert "white_level" in load(trained).predict(ten_bit)["error"][0]
    assert load(trained, white_level=1023).predict([eight_bit, ten_bit])["prediction"].nunique() == 1


def test_stray_bright_pixels_do_not_darken_an_image_and_a_users_white_level_holds(tmp_path):
    marked, floats = (4095 * RAMP).astype(np.uint16), RAMP.astype(np.float32)
    marked[0, -1], floats[0, -1] = 65535, 1.02
    assert (
        is_ramp(marked, 4095)
        and decode(marked, Rendering(white_level=4095)).brightness.peak == 4095
        and is_ramp(Image.fromarray(floats))
    )
    assert np.median(decode(marked, Rendering(white_level=100, white_is_fixed=True)).image) == 255


def test_a_16_bit_tiff_in_which_zero_is_white(tmp_path):
    Image.fromarray((65535 * (1 - RAMP)).astype(np.uint16)).save(tmp_path / "a.tif")
    tag = struct.pack("<HHI", 262, 3, 1)
    assert is_ramp((tmp_path / "a.tif").read_bytes().replace(tag + b"\1", tag + b"\0"))


def sixteen_bit(layout, white):
    """The ramp as a file with several channels."""
    grey = (white * RAMP).round().astype(np.uint16)
    colour, with_alpha = np.dstack([grey] * 3), np.dstack([grey, np.full_like(grey, 65535)])
    planar = {"photometric": "rgb", "planarconfig": "separate"}
    return {
        "png": imagecodecs.png_encode(colour),
        "grey png with alpha": imagecodecs.png_encode(with_alpha),
        "ppm": b"P6 32 20 65535\n" + colour.astype(">u2").tobytes(),
        "plain ppm": b"P3 32 20 65535\n" + " ".join(map(str, colour.ravel())).encode(),
        "tiff": imagecodecs.tiff_encode(colour, photometric="rgb"),
        "bigtiff": imagecodecs.tiff_encode(colour, photometric="rgb", bigtiff=True),
        "jpeg 2000": imagecodecs.jpeg2k_encode(colour),
        "planar tiff": imagecodecs.tiff_encode(np.stack([grey] * 3), **planar),
        "planar lzw tiff": imagecodecs.tiff_encode(np.stack([grey] * 3), compression="lzw", **planar),
        "grey tiff with alpha": imagecodecs.tiff_encode(with_alpha, photometric="minisblack", extrasample="unassalpha"),
    }[layout]


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize(
    "layout",
    [
        *("png", "grey png with alpha", "ppm", "plain ppm", "jpeg 2000"),
        *("tiff", "bigtiff", "planar tiff", "planar lzw tiff", "grey tiff with alpha"),
    ],
)
def test_every_layout_of_16_bits_honours_the_level(layout, white):
    assert is_ramp(sixteen_bit(layout, white), white)


def test_a_pil_image_that_is_not_loaded_yet_keeps_its_16_bits_and_stays_usable():
    image = Image.open(io.BytesIO(sixteen_bit("png", 4095)))
    assert is_ramp(image, 4095) and is_ramp(image, 4095) and np.asarray(image).max() == 15


def test_a_16_bit_image_is_laid_on_white():
    pixels = np.array([[[4095, 65535], [0, 65535], [0, 32768], [0, 0]]], np.uint16)
    shown = decode(imagecodecs.png_encode(pixels), Rendering(white_level=4095)).image
    assert np.asarray(shown)[0, :, 0].tolist() == [255, 0, 127, 255]


# Display P3's (200, 100, 50) in sRGB, by the matrix between the two sets of primaries.
IN_P3, IN_SRGB = (200, 100, 50), (215, 93, 31)


def colour_of(source, steps=STEPS):
    return steps.load(source)[8, 8].astype(int)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic"])
def test_display_p3_becomes_srgb_once(tmp_path, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    file = tmp_path / f"a.{suffix}"
    Image.new("RGB", (300, 200), IN_P3).save(file, icc_profile=display_p3_profile(), quality=100)
    with Image.open(file) as image:
        for source in (file, image, image.copy(), decode(file).image):
            assert np.abs(colour_of(source) - IN_SRGB).max() <= 3
    assert decode(file, STEPS).image.size == (300, 200)
    assert np.abs(colour_of(file, EARLIER) - IN_P3).max() <= 2


def test_a_heic_file_may_name_display_p3_by_its_code(tmp_path):
    photo = pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 48), IN_P3))
    photo.save(tmp_path / "a.heic", quality=100, save_nclx_profile=True, color_primaries=12)
    assert np.abs(colour_of(tmp_path / "a.heic") - IN_SRGB).max() <= 3


def test_a_grey_profile_applies_under_transparency():
    image = Image.new("LA", (16, 16), (55, 255))
    image.info["icc_profile"] = imagecodecs.cms_profile("gray", gamma=1.0)
    assert np.abs(colour_of(image) - 128).max() <= 1


@pytest.mark.parametrize("kind", ["srgb", "damaged", "for grey"])
def test_some_profiles_change_nothing(tmp_path, kind):
    profile = {
        "srgb": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        "damaged": display_p3_profile()[:150],
        "for grey": imagecodecs.cms_profile("gray", gamma=1.0),
    }[kind]
    plain = noise_image(tmp_path / "plain.png", 0, (200, 200))
    Image.open(plain).save(tmp_path / "tagged.png", icc_profile=profile)
    assert np.array_equal(STEPS.load(tmp_path / "tagged.png"), STEPS.load(plain))


@pytest.mark.parametrize("stored", ["run_v1", "run_v2", "model_v2.onnx"])
def test_an_earlier_model_keeps_its_pixels(stored):
    if stored.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    (steps,) = load(ROOT / "tests/fixtures" / stored).preprocessings
    photo = Image.new("RGB", (16, 16), IN_P3)
    photo.info["icc_profile"] = display_p3_profile()
    assert tuple(colour_of(photo, steps)) == IN_P3
    assert steps.load(sixteen_bit("ppm", 4095)).max() == 16 and not steps.dicom_as_displayed


def test_a_new_model_stores_its_rendering(trained):
    (steps,) = load(trained).preprocessings
    assert steps.colour_profiles and steps.full_bit_depth and steps.dicom_as_displayed


def tiff_with(tags):
    """A grey TIFF of four pixels, with more tags or other values."""
    tags = {256: 2, 257: 2, 258: 8, 262: 1, 273: 8, 279: 4} | tags
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items()))
    return b"II*\0" + struct.pack("<I4xH", 12, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 48213\n", "git lfs pull"),
        (tiff_with({50706: 0x0401}), "raw file"),
        (tiff_with({254: 1, 330: 8}), "raw file"),
        (tiff_with({256: 90_000, 257: 60_000, 322: 256, 323: 256}), "pyramid TIFF of 90,000 by 60,000"),
        (tiff_with({259: 33005}), r"compression \(number 33005\)"),
    ],
    ids=["lfs pointer", "dng", "nef", "whole slide", "jpeg 2000 tiles"],
)
def test_a_refusal_names_its_cause(content, cause):
    with pytest.raises(BadImage, match=cause):
        decode(content)


def test_a_tiff_of_webp_tiles_is_read():
    colour = np.dstack([(255 * RAMP).round().astype(np.uint8)] * 3)
    content = imagecodecs.tiff_encode(colour, photometric="rgb", compression="webp", level=100, tile=(16, 16))
    assert is_ramp(content)


def test_an_odd_exif_field_does_not_stop_a_photo_from_being_turned(tmp_path):
    orientation, text_for_a_number = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + text_for_a_number + bytes(4)
    Image.new("RGB", (32, 20)).save(tmp_path / "odd.jpg", exif=exif)
    Image.new("RGB", (32, 20)).save(tmp_path / "broken.png", exif=b"Exif\0\0not a directory")
    assert [decode(tmp_path / name).image.size for name in ("odd.jpg", "broken.png")] == [(20, 32), (32, 20)]


def test_decoding_in_threads_leaves_the_warning_filters_alone(tmp_path):
    file, before = noise_image(tmp_path / "a.png", 0, (300, 300)), list(warnings.filters)

    def filters_after_decoding(_):
        decode(file)
        return list(warnings.filters)

    with ThreadPoolExecutor(4) as pool:
        assert all(filters == before for filters in pool.map(filters_after_decoding, range(40)))


def test_a_glob_finds_the_same_images_as_its_folder(tmp_path):
    (tmp_path / "series").mkdir()
    for name in ("1.2.840.5", "IM0001", "a.png", "DICOMDIR", "notes.txt"):
        (tmp_path / name).touch()
    expected = [str(tmp_path / name) for name in ("1.2.840.5", "IM0001", "a.png")]
    assert list(expand(tmp_path / "*")) == list(expand(tmp_path)) == expected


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
    assert set(data.images.cache.errors) == set(bad) and len(data.table) == 24 and data.target.scale.ranks == (1, 2)
    assert data.images.crops(np.arange(24)).any((1, 2, 3)).all()
