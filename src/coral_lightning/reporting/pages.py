"""Filling the HTML templates, with every value escaped."""

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from coral_lightning.reporting.summary import number


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("coral_lightning.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment.get_template(template).render(values)


def data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def image_uri(image: Image.Image) -> str:
    """A small JPEG of the image, to embed in a page."""
    buffer = io.BytesIO()
    image.thumbnail((160, 160))
    image.save(buffer, "JPEG")
    return data_uri("image/jpeg", buffer.getvalue())
