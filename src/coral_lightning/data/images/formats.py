"""Opening image files: telling their format, and reading the values that Pillow would cut to 8 bits."""

from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import COMPRESSION_INFO, ImageFileDirectory_v2

from coral_lightning.data.images.bit_depth import HighBitDepth
from coral_lightning.errors import BadImage, require_extra

MAX_PIXELS = 120_000_000
TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 1_000_000} megapixels"
# The formats are named, because Pillow would hand some others to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_HIGH_BIT_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_WEBP = 50001  # a compression of pyramid TIFFs that Pillow's wheels lack
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # a TIFF's photometric interpretations

Picture = Image.Image | HighBitDepth


def open_picture(stream: IO[bytes], at_least: int | None, full_bit_depth: bool) -> tuple[Picture, dict[str, Any]]:
    """The first image in a file, and its `orientation` and `icc_profile`. It may be reduced to `at_least` pixels."""
    stream.seek(0)
    start = stream.read(40)
    formats: tuple[str, ...] = _FORMATS
    if start[4:8] == b"ftyp" and start[8:12] in _HEIC_BRANDS and b"avif" not in start:
        require_extra("heic", "pillow_heif")
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = ("HEIF",)
    elif start.startswith(_TIFF_STARTS):
        tags = ImageFileDirectory_v2(start[: 16 if b"+" in start[:4] else 8])  # a BigTIFF has a longer header
        stream.seek(tags.next)
        tags.load(stream)
        _refuse_unusable_tiff(tags, start)
        if channels := _tiff_channels(stream, tags, full_bit_depth):
            return channels, {"orientation": tags.get(Tag.Orientation), "icc_profile": tags.get(Tag.InterColorProfile)}
    image = Image.open(stream, formats=formats)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if at_least:
        image.draft(None, (at_least, at_least))
    channels = _other_channels(stream, image, full_bit_depth)
    return channels or picture_of(image), metadata_of(image)


def picture_of(image: Image.Image) -> Picture:
    image.load()
    if image.mode not in _HIGH_BIT_MODES:
        return image
    # Pillow inverts a TIFF in which zero is white only if it has 8 bits.
    is_inverted = getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return HighBitDepth(np.asarray(image), is_inverted)


def metadata_of(image: Image.Image) -> dict[Any, Any]:
    """Ask after loading the image, since Pillow turns a TIFF upright as it loads."""
    try:
        return image.info | {"orientation": image.getexif().get(Tag.Orientation)}
    except Exception:  # a viewer, too, shows a photo whose EXIF block cannot be parsed
        return image.info | {"orientation": None}


def _refuse_unusable_tiff(tags: ImageFileDirectory_v2, start: bytes) -> None:
    is_preview = tags.get(Tag.NewSubfileType, 0) & 1 and Tag.SubIFDs in tags
    if is_preview or Tag.DNGVersion in tags or start[8:11] == b"CR\2":
        raise BadImage("a camera's raw file, of which only a preview could be read; export it as TIFF or JPEG")
    width, height = tags.get(Tag.ImageWidth, 0), tags.get(Tag.ImageLength, 0)
    if Tag.TileWidth in tags and width * height > MAX_PIXELS:
        raise BadImage(
            f"a tiled or pyramid TIFF of {width:,} by {height:,} pixels, such as a whole slide, and {TOO_LARGE}; "
            "cut it into tiles, or export one of its smaller levels"
        )
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if (compression := tags.get(Tag.Compression, 1)) not in COMPRESSION_INFO:
        raise BadImage(
            f"a TIFF whose compression (number {compression}) cannot be read, as in some pyramid TIFFs of whole "
            "slides; export tiles or one level as PNG or plain TIFF"
        )


def _tiff_channels(stream: IO[bytes], tags: ImageFileDirectory_v2, full_bit_depth: bool) -> Picture | None:
    """The values of a TIFF that has several channels of more than 8 bits, or that is compressed as WebP."""
    kind, bits = tags.get(Tag.PhotometricInterpretation), np.max(tags.get(Tag.BitsPerSample, 1))
    is_webp = tags.get(Tag.Compression) == _WEBP
    if not is_webp and (tags.get(Tag.SamplesPerPixel, 1) == 1 or bits < 16 or kind not in (_BLACK_IS_ZERO, _RGB)):
        return None
    import imagecodecs

    stream.seek(0)
    values = imagecodecs.tiff_decode(stream.read())
    if is_webp:
        return Image.fromarray(values)
    if tags.get(Tag.PlanarConfiguration) == 2:
        values = np.moveaxis(values, 0, -1)
        if not full_bit_depth and kind == _RGB and bits == 16:  # the pixels that Pillow gives
            if tags.get(Tag.Compression, 1) == 1:
                return None
            values = (values >> 8) * 257
    colours = 3 if kind == _RGB else 1
    has_alpha = np.max(tags.get(Tag.ExtraSamples, 1)) > 0  # zero marks a channel with no stated meaning
    return _split_alpha(values[..., : colours + has_alpha], full_bit_depth)


def _other_channels(stream: IO[bytes], image: Any, full_bit_depth: bool) -> HighBitDepth | None:
    """The values of a PNG, a PPM or a JPEG 2000 file that has several channels of 16 bits."""
    if image.format not in ("PNG", "PPM", "JPEG2000") or image.mode not in ("RGB", "RGBA", "LA"):
        return None
    codec, _, offset, layout = image.tile[0]
    if layout in ("RGB;16B", "RGBA;16B") or (full_bit_depth and layout == "LA;16B"):
        import imagecodecs

        stream.seek(0)
        return _split_alpha(imagecodecs.png_decode(stream.read()), full_bit_depth)
    if full_bit_depth and codec == "jpeg2k":
        import imagecodecs

        stream.seek(0)
        content = stream.read()
        if content[content.index(_JPEG_2000_START) + 42] == 15:  # the first channel's bits, less one
            return _split_alpha(imagecodecs.jpeg2k_decode(content), full_bit_depth)
    if full_bit_depth and layout == ("RGB", 65535):  # a smaller maximum states the bit depth, and Pillow honours it
        stream.seek(offset)
        count = 3 * image.width * image.height
        if codec == "ppm_plain":
            values = np.array(stream.read().split()[:count], np.uint16)
        else:
            values = np.frombuffer(stream.read(), ">u2", count).astype(np.uint16)
        return HighBitDepth(values.reshape(image.height, image.width, 3))
    return None


def _split_alpha(values: np.ndarray, full_bit_depth: bool) -> HighBitDepth | None:
    """Returns None where the image is left to Pillow."""
    colour = values[..., :3] if values.shape[2] > 2 else values[..., 0]
    if values.shape[2] in (1, 3):
        return HighBitDepth(colour)
    alpha = values[..., -1]
    if not full_bit_depth:
        return None if alpha.min() < 256 and colour.max() > 32767 else HighBitDepth(colour)
    # Some programs write the alpha channel in the bit depth of the colours.
    opaque = 1 if alpha.dtype.kind == "f" else 4095 if alpha.max() == 4095 else np.iinfo(alpha.dtype).max
    return HighBitDepth(colour, alpha=np.rint(alpha * (255 / opaque)).astype(np.uint8))
