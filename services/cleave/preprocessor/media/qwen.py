"""Qwen2.5-VL: a grid of tokens, whose time axis follows a video's clock."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
from PIL import Image

from cleave.checkpoint.processor import image_config, video_config
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.vision import vision_config
from cleave.migration.objects import ProcessorKwargs
from cleave.preprocessor.media.family import Layout, MediaProcessor, Placeholder, marker_id
from cleave.preprocessor.media.grid import FRAMES_PER_SECOND, FRAMES_PER_STEP, Grid, spread
from cleave.preprocessor.media.kwargs import for_images, for_videos
from cleave.preprocessor.media.video import Video
from cleave.text.tokenizer import Tokenizer

_FRAME_TOKENS = 768  # the publisher's limit; its checkpoints state only the far larger one for images


class QwenVLProcessor(MediaProcessor):
    takes_video = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, given: ProcessorKwargs) -> None:
        vision, images = vision_config(checkpoint.config), image_config(checkpoint)
        images, videos = for_images(images, given), for_videos(video_config(checkpoint) or images, given)
        cell = vision.patch_size * vision.merge
        self._image_id, self._video_id = marker_id(tokenizer, "<|image_pad|>"), marker_id(tokenizer, "<|video_pad|>")
        self._images = Grid(cell, 4 * cell**2, 1280 * cell**2).configured(images)
        frames = Grid(cell, 128 * cell**2, _FRAME_TOKENS * cell**2).configured(videos)
        self._frames = replace(
            frames, max_pixels=given.video_max_pixels or min(frames.max_pixels, _FRAME_TOKENS * cell**2)
        )
        self._rate = Fraction(str(given.fps or FRAMES_PER_SECOND))
        self._min_frames = videos.min_frames or 4
        self._max_frames = videos.max_frames or 768
        self._ticks_per_second = vision.tokens_per_second

    def placeholders(self, token_ids: Sequence[int]) -> list[Placeholder]:
        marks = (self._image_id, self._video_id)
        return [Placeholder(at, at + 1, token == marks[1]) for at, token in enumerate(token_ids) if token in marks]

    def image(self, image: Image.Image) -> Layout:
        return self._images.layout(self._image_id, image.size, [0], lambda: [image])

    def video(self, video: Video, budget: int) -> Layout:
        wanted = max(int(video.length / video.rate * self._rate), self._min_frames)
        steps = max(min(wanted, self._max_frames, video.length) // FRAMES_PER_STEP, 1)
        indices = spread(video.length, steps * FRAMES_PER_STEP)
        ticks = np.float32(video.length / video.rate / steps) * np.float32(self._ticks_per_second)
        times = (np.arange(steps, dtype=np.float32) * ticks).astype(np.int64)
        grid = self._frames.within(budget, len(indices))
        return grid.layout(self._video_id, video.size(), times, lambda: video.frames(indices))
