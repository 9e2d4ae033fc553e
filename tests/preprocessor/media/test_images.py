"""Images as people send them."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cleave.errors import InvalidRequest
from cleave.preprocessor.media.images import decode_image
from tests.drawings import pattern, saved

IMAGE = pattern(24, 16)
WHITE = [255, 255, 255]


def decoded(data, max_pixels=1_000_000):
    return np.asarray(decode_image(data, max_pixels)).astype(int)


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("WEBP", {"lossless": True})])
def test_lossless_file_gives_its_pixels(format, options):
    assert (decoded(saved(IMAGE, format, **options)) == np.asarray(IMAGE)).all()


@pytest.mark.parametrize(
    ("format", "mode", "colour", "rgb", "options"),
    [
        ("JPEG", "RGB", (200, 40, 90), (200, 40, 90), {}),
        ("JPEG", "RGB", (200, 40, 90), (200, 40, 90), {"progressive": True}),
        ("MPO", "RGB", (200, 40, 90), (200, 40, 90), {"save_all": True, "append_images": [IMAGE]}),
        ("JPEG", "L", 77, (77, 77, 77), {}),
        ("JPEG", "CMYK", (0, 255, 255, 0), (255, 0, 0), {}),
        ("JPEG", "CMYK", (0, 0, 0, 128), (127, 127, 127), {}),
        ("WEBP", "RGB", (200, 40, 90), (200, 40, 90), {"quality": 100}),
        ("GIF", "RGB", (200, 40, 90), (200, 40, 90), {"save_all": True, "append_images": [IMAGE]}),
        ("PNG", "1", 1, WHITE, {}),
        ("PNG", "P", (200, 40, 90), (200, 40, 90), {}),
        ("PNG", "I;16", 0x4000, (64, 64, 64), {}),
        ("PNG", "RGBA", (0, 0, 0, 0), WHITE, {}),
        ("PNG", "RGBA", (0, 0, 255, 102), (153, 153, 255), {}),
        ("WEBP", "RGBA", (0, 0, 255, 102), (153, 153, 255), {"lossless": True}),
        ("PNG", "LA", (0, 51), (204, 204, 204), {}),
        ("PNG", "P", (9, 9, 9), WHITE, {"transparency": 0}),
        ("GIF", "P", (9, 9, 9), WHITE, {"transparency": 0}),
        ("PNG", "RGB", (1, 2, 3), WHITE, {"transparency": (1, 2, 3)}),
        ("PNG", "I;16", 0x4000, WHITE, {"transparency": 0x4000}),
    ],
)
def test_each_kind_of_image_looks_as_it_does_on_white(format, mode, colour, rgb, options):
    pixels = decoded(saved(Image.new(mode, (24, 16), colour), format, **options))
    assert pixels.shape == (16, 24, 3)
    assert np.abs(pixels - rgb).max() <= 2


# How a camera stores an upright image under each value of the EXIF tag.
STORED = {
    1: lambda upright: upright,
    2: lambda upright: upright[:, ::-1],
    3: lambda upright: upright[::-1, ::-1],
    4: lambda upright: upright[::-1],
    5: lambda upright: upright.swapaxes(0, 1),
    6: lambda upright: np.rot90(upright),
    7: lambda upright: upright[::-1, ::-1].swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
    99: lambda upright: upright,
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_undone(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation](np.asarray(IMAGE)))
    data = saved(stored, format, exif=exif, quality=100, subsampling=0, lossless=True)
    assert np.abs(decoded(data) - np.asarray(IMAGE)).max() <= 4


def test_broken_exif_leaves_the_image_as_stored():
    assert (decoded(saved(IMAGE, exif=b"Exif\0\0not a tiff header")) == np.asarray(IMAGE)).all()


def png_claiming(width, height):
    """A header for this size, over the few bytes of a small image."""
    data = saved(IMAGE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (png_claiming(1001, 1000), "1001 x 1000 pixels, more than 1000000"),
        (png_claiming(100_000, 100_000), "too many pixels"),
        (png_claiming(1, 201), "over 200 times the other"),
        (png_claiming(1000, 1000), "damaged"),
        (saved(IMAGE)[:400], "cut short"),
        (saved(pattern(200, 200), "JPEG")[:3000], "cut short"),
        (saved(IMAGE, "JPEG", progressive=True) + b"\xff\xda" * 1000, "more than 1000 scans"),
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG, JPEG, WebP or GIF"),
        (saved(IMAGE, "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (saved(IMAGE, "EPS"), "not a PNG, JPEG, WebP or GIF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_file_is_refused_with_the_cause(data, message):
    with pytest.raises(InvalidRequest, match=message):
        decoded(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
@settings(max_examples=50)
@given(changes=st.dictionaries(st.integers(0, 300), st.integers(0, 255), min_size=1, max_size=4))
def test_damaged_file_is_a_image_or_a_clear_error(format, changes):
    data = bytearray(saved(IMAGE, format))
    for place, value in changes.items():
        data[place % len(data)] = value
    try:
        assert decode_image(bytes(data), 1_000_000).mode == "RGB"
    except InvalidRequest as error:
        assert error.message.startswith("it")
