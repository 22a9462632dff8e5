"""Converting the colours of an image to sRGB, by the profile that its file holds."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

_PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_DISPLAY_P3 = 12  # the code of its primaries in a HEIC file that has no ICC profile


def srgb_transform(metadata: dict[str, Any], mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the image needs none. As in a viewer, a profile that is damaged or does not fit the image is ignored."""
    profile = metadata.get("icc_profile")
    if not profile and metadata.get("nclx_profile", {}).get("color_primaries") == _DISPLAY_P3:
        profile = display_p3_profile()
    if not isinstance(profile, bytes):
        return None
    profile_mode = _PROFILE_MODES.get(profile[16:20])
    image_mode = "CMYK" if mode == "CMYK" else "L" if mode in ("L", "LA") else "RGB"
    return _transform(profile, image_mode) if profile_mode == image_mode else None


@lru_cache(maxsize=1)
def display_p3_profile() -> bytes:
    import imagecodecs

    coded = np.linspace(0, 1, 1024)
    srgb_curve = np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    return imagecodecs.cms_profile(
        "rgb",
        whitepoint=(0.3127, 0.3290, 1),
        primaries=(0.680, 0.320, 1, 0.265, 0.690, 1, 0.150, 0.060, 1),
        transferfunction=np.rint(65535 * srgb_curve).astype(np.uint16),
    )


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # There are many profiles for sRGB itself. They are known by changing no colour, and then cost nothing.
    sample = Image.frombytes(mode, (64, 64), np.random.default_rng(0).bytes(64 * 64 * len(mode)))
    change = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
    return transform if np.abs(change).mean() > 0.25 else None
