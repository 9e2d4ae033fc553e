"""What Qwen2.5-VL and ERNIE 4.5-VL share: an image keeps its shape, and becomes a grid of tokens."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from PIL import Image

from cleave.checkpoint.processor import ProcessorConfig
from cleave.preprocessor.media.family import Layout

FRAMES_PER_SECOND = 2
FRAMES_PER_STEP = 2  # the frames that one layer of tokens covers


@dataclass(frozen=True)
class Grid:
    cell: int  # the side of one token's square, in pixels
    min_pixels: int
    max_pixels: int

    def configured(self, config: ProcessorConfig) -> "Grid":
        """With the bounds that a processor's config gives, in either of their spellings."""
        return Grid(
            self.cell,
            config.min_pixels or config.size.shortest_edge or config.size.min_pixels or self.min_pixels,
            config.max_pixels or config.size.longest_edge or config.size.max_pixels or self.max_pixels,
        )

    def within(self, tokens: int, frames: int) -> "Grid":
        """For a video whose `frames` should together take at most `tokens`."""
        share = tokens * self.cell**2 * FRAMES_PER_STEP // frames
        return replace(self, max_pixels=max(min(self.max_pixels, share), int(self.min_pixels * 1.05)))

    def shape(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows: the nearest whole cells, scaled where their area is out of bounds."""
        cell = self.cell
        columns, rows = round(width / cell), round(height / cell)
        if columns * rows * cell**2 > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            return max(math.floor(width / shrink / cell), 1), max(math.floor(height / shrink / cell), 1)
        if columns * rows * cell**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            return math.ceil(width * grow / cell), math.ceil(height * grow / cell)
        return columns, rows

    def layout(
        self, token_id: int, size: tuple[int, int], times: Iterable[int], frames: Callable[[], Iterable[Image.Image]]
    ) -> Layout:
        """One layer of tokens at each of `times`, for frames of `size`."""
        columns, rows = self.shape(*size)
        axes = np.meshgrid(list(times), np.arange(rows), np.arange(columns), indexing="ij")
        offsets = np.stack(axes).reshape(3, -1)
        target, count = (columns * self.cell, rows * self.cell), offsets.shape[1]
        return Layout(
            [token_id] * count,
            range(count),
            lambda: (frame.resize(target, Image.Resampling.BICUBIC) for frame in frames()),
            offsets,
        )


def spread(length: int, count: Fraction | int) -> list[int]:
    """The indices of `count` evenly spaced frames, with the last repeated to fill its step."""
    indices = [int(index * length // count) for index in range(math.ceil(count))]
    return indices + indices[-1:] * (-len(indices) % FRAMES_PER_STEP)
