"""Decoding an image file as a viewer shows it, within a limit on its pixels.

Both pytest's process and the workers need this, so Pillow is imported only when it is used.
"""

from __future__ import annotations

import io
import warnings
from functools import lru_cache
from typing import TYPE_CHECKING

from . import input_limits
from .errors import ConfigError
from .media import Media

if TYPE_CHECKING:
    from PIL.Image import Image

_EXIF_ORIENTATION = 0x0112


def opened(file: Media) -> Image:
    """Return the image's pixels as the file stores them, in its own mode and orientation.

    A damaged file is a ConfigError. So is one with too many pixels, before any is decoded.
    """
    from PIL import Image as pillow

    too_large = ConfigError(
        f"{file.name} has over {input_limits.PIXELS:,} pixels; scale it down, or leave it out"
    )
    try:
        with warnings.catch_warnings():
            # Our own limit is below the one at which Pillow warns.
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            image = pillow.open(io.BytesIO(file.data), formats=[file.mime_type.partition("/")[2]])
        if image.width * image.height <= input_limits.PIXELS:
            image.load()
            return image
    except pillow.DecompressionBombError:
        pass
    except Exception as error:  # Decoders let errors of any type through.
        reason = "its header is unreadable" if "BytesIO" in str(error) else str(error)
        raise ConfigError(
            f"{file.name} is a damaged image ({reason:.200}); copy it again, or leave it out"
        ) from None
    raise too_large


@lru_cache(maxsize=64)
def is_turned(file: Media) -> bool:
    """Return whether the image's EXIF data say to show it in another orientation than it has."""
    return opened(file).getexif().get(_EXIF_ORIENTATION, 1) != 1


def has_transparency(file: Media) -> bool:
    """Return whether the image has an alpha channel, or a colour that stands for transparent."""
    image = opened(file)
    return "A" in image.getbands() or "transparency" in image.info


@lru_cache(maxsize=64)
def check_image(file: Media) -> None:
    """Raise a ConfigError if the image is damaged or too large. A success is cached."""
    opened(file)
