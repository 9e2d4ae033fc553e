"""Decodes an image file to upright RGB."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cleave.errors import InvalidRequest

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_ASPECT_RATIO = 200
# Each scan of a progressive JPEG is a pass over all its pixels, however few bytes it has. Encoders write about ten.
MAX_JPEG_SCANS = 1000

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error)


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """The file's type comes from its bytes. An animation gives its first frame."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        check_size(*image.size, max_pixels)
        if image.info.get("progressive") and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
            raise InvalidRequest(f"it is a JPEG of more than {MAX_JPEG_SCANS} scans")
        image.load()
        return _upright(_rgb(image), image)
    except UnidentifiedImageError:
        raise InvalidRequest("it is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise InvalidRequest("it has too many pixels (--max-media-pixels)") from None
    except _DAMAGE:
        raise InvalidRequest("its file is damaged or cut short") from None


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidRequest(f"it has {width} x {height} pixels, more than {max_pixels} (--max-media-pixels)")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequest(f"it has {width} x {height} pixels: one side is over {MAX_ASPECT_RATIO} times the other")


def _rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white."""
    if image.mode == "I;16":  # Pillow's own conversion would clip 16-bit grey, not scale it
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def _upright(image: Image.Image, source: Image.Image) -> Image.Image:
    try:
        turn = _UPRIGHT.get(source.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:  # viewers show such an image as it is stored
        return image
    return image if turn is None else image.transpose(turn)
