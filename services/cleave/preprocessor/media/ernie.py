"""ERNIE 4.5-VL: a grid of tokens between two markers, with the time written on each frame of a video."""

import io
from collections.abc import Iterator, Sequence
from fractions import Fraction

from PIL import Image, ImageDraw, ImageFont

from cleave.checkpoint.processor import ProcessorConfig, image_config, video_config
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.vision import vision_config
from cleave.migration.objects import ProcessorKwargs
from cleave.preprocessor.media.family import Layout, MediaProcessor, Placeholder, marker_id
from cleave.preprocessor.media.grid import FRAMES_PER_SECOND, FRAMES_PER_STEP, Grid, spread
from cleave.preprocessor.media.kwargs import for_images, for_videos
from cleave.preprocessor.media.video import Video
from cleave.text.tokenizer import Tokenizer

_FONT = "Roboto-Regular.ttf"


class ErnieVLProcessor(MediaProcessor):
    takes_video = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, given: ProcessorKwargs) -> None:
        vision, images = vision_config(checkpoint.config), for_images(image_config(checkpoint), given)
        videos = for_videos(video_config(checkpoint) or ProcessorConfig(), given)
        cell = vision.patch_size * vision.merge
        self._image_id = marker_id(tokenizer, "<|IMAGE_PLACEHOLDER|>")
        self._video_id = tokenizer.token_id("<|VIDEO_PLACEHOLDER|>") or self._image_id
        self._markers = {
            marker_id(tokenizer, f"<|{kind}_START|>"): (marker_id(tokenizer, f"<|{kind}_END|>"), kind == "VIDEO")
            for kind in ("IMAGE", "VIDEO")
        }
        self._images = Grid(cell, 4 * cell**2, 6177 * cell**2).configured(images)
        self._frames = Grid(cell, 299 * cell**2, 1196 * cell**2).configured(videos)
        self._rate = Fraction(str(given.fps or FRAMES_PER_SECOND))
        self._min_frames = videos.min_frames or 16
        self._max_frames = videos.max_frames or 180
        font = checkpoint.folder / _FONT
        self._font = font.read_bytes() if font.is_file() else None

    def placeholders(self, token_ids: Sequence[int]) -> list[Placeholder]:
        """All between a pair of markers: the publisher's template writes plain text there, not one token."""
        found, start, closing, video = [], 0, None, False
        for at, token in enumerate(token_ids):
            if token in self._markers:
                start, (closing, video) = at + 1, self._markers[token]
            elif token == closing:
                found.append(Placeholder(start, at, video))
                closing = None
        return found

    def image(self, image: Image.Image) -> Layout:
        return self._images.layout(self._image_id, image.size, [0], lambda: [image])

    def video(self, video: Video, budget: int) -> Layout:
        wanted = max(video.length / video.rate * self._rate, Fraction(self._min_frames))
        indices = spread(video.length, min(wanted, Fraction(min(self._max_frames, video.length))))

        def frames() -> Iterator[Image.Image]:
            for index, frame in zip(indices, video.frames(indices), strict=True):
                self._write_time(frame, index / float(video.rate))
                yield frame

        grid = self._frames.within(budget, len(indices))
        return grid.layout(self._video_id, video.size(), range(len(indices) // FRAMES_PER_STEP), frames)

    def _write_time(self, frame: Image.Image, seconds: float) -> None:
        size = max(min(frame.size) // 10, 1)
        font = ImageFont.load_default(size)
        if self._font:  # the other layout engine is on some hosts only, and all must draw the same pixels
            font = ImageFont.truetype(io.BytesIO(self._font), size, layout_engine=ImageFont.Layout.BASIC)
        text = f"time: {int(seconds // 3600):02}:{int(seconds % 3600 // 60):02}:{seconds % 60:05.2f}"
        ImageDraw.Draw(frame).text((0, 0), text, "black", font, stroke_width=size // 10, stroke_fill="white")
