"""What images add to a sequence: embeddings in place of some tokens, and rotary positions on three axes."""

from collections.abc import Callable, Mapping

import numpy as np

from cleave.errors import CleaveError
from cleave.ops.base import Floats, Ints
from cleave.v1.job_pb2 import Job
from cleave.v1.preprocessor_pb2 import Pixels

PixelsByDigest = Mapping[bytes, Pixels]


class SequenceImages:
    def __init__(self, job: Job, pixels: PixelsByDigest | None) -> None:
        self.embeddings: list[tuple[Ints, Floats]] = []  # the last chunk's media positions, and their embeddings
        self._pixels = pixels
        self._rows = [(media.digest, np.array(media.rows, np.int32)) for media in job.media if media.rows]
        self._ends = {digest: int(rows[-1]) + 1 for digest, rows in self._rows}
        self._end = max(self._ends.values(), default=0)
        self._encoded: dict[bytes, Floats] = {}
        self._rotary = np.array(job.rotary_positions, np.int32).reshape(3, -1)
        self._shift = int(self._rotary.max(initial=-1)) + 1 - self._rotary.shape[1]

    def lacking(self, start: int) -> list[bytes]:
        """Until it has pixels, the digests of the images that reach to `start` or beyond."""
        return [digest for digest, end in self._ends.items() if end > start] if self._pixels is None else []

    def supply(self, pixels: PixelsByDigest) -> None:
        self._pixels = pixels

    def encode(self, start: int, stop: int, encoder: Callable[[Pixels], Floats]) -> None:
        """Sets `embeddings` for this range. Each image is encoded once, when first met."""
        self.embeddings = []
        if start >= self._end:
            return
        for digest, rows in self._rows:
            first, last = np.searchsorted(rows, (start, stop))
            if first == last:
                continue
            if digest not in self._encoded:
                self._encoded[digest] = np.array(encoder((self._pixels or {})[digest]))
            encoded = self._encoded[digest]
            if len(encoded) != len(rows):
                raise CleaveError(f"An image gave {len(encoded)} embeddings for {len(rows)} positions.")
            self.embeddings.append((rows[first:last], encoded[first:last]))
        self._encoded = {digest: encoded for digest, encoded in self._encoded.items() if self._ends[digest] > stop}

    def rotary_positions(self, start: int, stop: int) -> Ints | None:
        """[3, stop - start], or None for a model with one axis."""
        prompt_length = self._rotary.shape[1]
        if not prompt_length:
            return None
        later = np.arange(max(start, prompt_length), stop, dtype=np.int32) + self._shift
        return np.concatenate([self._rotary[:, start:stop], np.tile(later, (3, 1))], axis=1)
