"""Cuts pixels into the patches that an encoder reads, and says where each one lies."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cleave.checkpoint.processor import ProcessorConfig
from cleave.ops.base import Floats
from cleave.v1.preprocessor_pb2 import Pixels

Frames = NDArray[np.uint8]  # [frames, height, width, 3]
Colour = tuple[float, float, float]

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_ROTARY_BASE = 10_000.0


def frame_groups(pixels: Pixels, frames: int) -> Iterator[Frames]:
    """`frames` at a time. No attention crosses a group, so an encoder never holds more than one."""
    whole = np.frombuffer(pixels.data, np.uint8).reshape(tuple(pixels.shape))
    return (whole[start : start + frames] for start in range(0, len(whole), frames))


class Patcher:
    """Patches of `side` pixels, ordered so that the `merge` x `merge` that make one token are neighbours."""

    def __init__(self, side: int, merge: int, config: ProcessorConfig, mean: Colour, std: Colour) -> None:
        self._side, self._merge = side, merge
        self._mean = np.array(config.image_mean or mean, np.float32)
        self._std = np.array(config.image_std or std, np.float32)

    def grid(self, frames: Frames) -> tuple[int, int]:
        """Rows and columns of tokens."""
        cell = self._side * self._merge
        return frames.shape[1] // cell, frames.shape[2] // cell

    def patches(self, frames: Frames) -> Floats:
        """[patches, 3 * frames * side * side], normalized."""
        (rows, columns), merge, side = self.grid(frames), self._merge, self._side
        values = ((frames / np.float32(255) - self._mean) / self._std).astype(np.float32, copy=False)
        cut = values.reshape(len(frames), rows, merge, side, columns, merge, side, 3)
        return cut.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(rows * columns * merge**2, -1)

    def places(self, rows: int, columns: int) -> NDArray[np.int64]:
        """[patches, 2] the row and column of each patch in a grid of tokens."""
        merge = self._merge
        places = np.indices((rows * merge, columns * merge)).reshape(2, rows, merge, columns, merge)
        return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def angles(self, frames: Frames, head_size: int) -> Floats:
        """[patches, head size / 2]: half of a head's pairs rotate with the patch's row, and half with its column."""
        pairs = head_size // 4
        angles = self.places(*self.grid(frames))[..., None] * _ROTARY_BASE ** (-np.arange(pairs) / pairs)
        return angles.reshape(-1, 2 * pairs).astype(np.float32)
