"""A decoder plugin for pydicom that reads JPEG Lossless, 12-bit JPEG and JPEG-LS through imagecodecs."""

from typing import Any

from pydicom import pixels, uid

_SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)
_END_OF_IMAGE = b"\xff\xd9"


def register() -> None:
    for syntax in _SYNTAXES:
        pixels.get_decoder(syntax).add_plugin("coral_lightning", (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    return syntax in _SYNTAXES


def decode_frame(frame: bytes, runner: Any) -> bytes:
    import imagecodecs

    if _END_OF_IMAGE not in frame:  # the decoders would invent the rest, or search for it for minutes
        raise ValueError("the compressed image is truncated")
    # A damaged frame that claims to be larger than this fails, and does not fill the memory.
    room: Any = bytearray(2 * runner.rows * runner.columns * runner.samples_per_pixel)
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame, out=room)
    else:
        space = "RGB" if runner.samples_per_pixel == 3 else None  # converts nothing, since pydicom does that
        values = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space, out=room)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return values.tobytes()
