"""Reads one image file as a viewer would show it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from rgcore import InputError, first_line, is_out_of_memory

Size = tuple[int, int]  # height, width
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")  # Pillow's names
MAX_16_BIT = 2**16 - 1
_RESAMPLING = Image.Resampling.BILINEAR  # it averages when it shrinks, and never overshoots


def read_pixels(file: Path, size: Size | None, channels: int) -> np.ndarray:
    """[channels, height, width], as uint8, or as uint16 for a 16-bit grey image."""
    try:
        with Image.open(file, formats=FORMATS) as image:
            return _pixels(image, size, channels)
    except UnidentifiedImageError:
        raise InputError(
            f"data.path: {file} is not a JPEG, PNG, WebP, TIFF, BMP, GIF or PPM image that Pillow "
            "can read. Convert it, or move it away."
        ) from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"data.path: {file} cannot be read: {first_line(error).rstrip('.')}. "
            "Convert it, or move it away."
        ) from error


def _pixels(image: Image.Image, size: Size | None, channels: int) -> np.ndarray:
    # A camera's JPEG, which Pillow calls MPO, has a preview or a depth map as its second frame.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise ValueError("it has several frames")
    # Pillow opens a 16-bit PGM, and before version 10.3 a 16-bit PNG, as 32-bit.
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF")
    if image.mode in ("I", "F") and not is_16_bit:
        raise ValueError("its pixels are signed or 32-bit numbers, which have no fixed range")

    if size:  # a large JPEG decodes several times faster at a fraction of its size
        image.draft(None, (2 * max(size), 2 * max(size)))
    ImageOps.exif_transpose(image, in_place=True)

    if is_16_bit:
        image = Image.fromarray(np.asarray(image).astype(np.float32))
        grey = np.asarray(_fitted(image, size)).round().astype(np.uint16)
        return np.stack([grey] * channels)

    image = _opaque(image).convert("RGB" if channels == 3 else "L")
    pixels = np.atleast_3d(np.asarray(_fitted(image, size)))
    return pixels.transpose(2, 0, 1)


def _opaque(image: Image.Image) -> Image.Image:
    """The image on a white background. Dropping the alpha channel would show hidden colours."""
    if not image.has_transparency_data:
        return image
    layer = image.convert("RGBA")
    flattened = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)

    darkest, _ = flattened.convert("L").getextrema()
    least_opaque, most_opaque = layer.getchannel("A").getextrema()
    if darkest == 255 and least_opaque != most_opaque:
        raise ValueError("it is white on a transparent background, which rg would make white too")
    return flattened


def _fitted(image: Image.Image, size: Size | None) -> Image.Image:
    """Scaled until it just covers the size, and then cropped around its centre."""
    if size is None:
        return image
    height, width = size
    return ImageOps.fit(image, (width, height), _RESAMPLING)
