"""Images in a form that a browser shows."""

import base64
import io

from PIL import Image


def jpeg_of(image: Image.Image, longest_side: int, quality: int = 85) -> bytes:
    """A JPEG of the image, made smaller if need be. Colour keeps its full resolution, since it may be the grade."""
    smaller = image.copy()
    smaller.thumbnail((longest_side, longest_side))
    smaller.save(buffer := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
    return buffer.getvalue()


def data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def image_uri(image: Image.Image, longest_side: int = 160) -> str:
    """A small JPEG of the image, to embed in a page."""
    return data_uri("image/jpeg", jpeg_of(image, longest_side))
