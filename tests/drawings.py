"""Pictures and videos for tests, drawn here, and the message parts that carry them."""

import base64
import io

import av
import numpy as np
from PIL import Image, ImageDraw


def pattern(width, height, seed=0) -> Image.Image:
    """Blocks of colour under noise: no two places, turns or seeds look alike."""
    random = np.random.RandomState(seed)
    blocks = random.randint(0, 224, (height // 8 + 1, width // 8 + 1, 3)).repeat(8, 0).repeat(8, 1)
    return Image.fromarray((blocks[:height, :width] + random.randint(0, 32, (height, width, 3))).astype(np.uint8))


def red_circle() -> Image.Image:
    image = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(image).ellipse((250, 10, 390, 150), fill="red")
    return image


def saved(image, format="PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def filmed(frames, rate, format="mov", codec="png", pixel_format="rgb24", rotation=0) -> bytes:
    """By default lossless, so that the frames come back as they were."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate)
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()


def data_url(data, kind="image/png") -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def picture_part(image) -> dict:
    return {"type": "image_url", "image_url": {"url": data_url(saved(image))}}


def video_part(frames, rate) -> dict:
    return {"type": "video_url", "video_url": {"url": data_url(filmed(frames, rate), "video/quicktime")}}
