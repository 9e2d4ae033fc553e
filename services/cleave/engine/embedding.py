"""A sequence whose hidden states become an embedding, or a classifier's outputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.engine.images import PixelsByDigest
from cleave.engine.sequence import Sequence
from cleave.errors import CleaveError
from cleave.models.classifier import ClassifierHead
from cleave.ops.base import Floats
from cleave.v1.inference_pb2 import Embedding, Pooling
from cleave.v1.job_pb2 import Job


class EmbeddingSequence(Sequence):
    reads_logits = False
    enters_cache = False  # nothing would ever match it, and it would push out prefixes that do
    preemptible = False  # a replay would read its rows twice

    def __init__(self, job: Job, pixels: PixelsByDigest | None = None) -> None:
        super().__init__(job, list(job.token_ids), pixels)
        self._method = job.pooling.method
        self._dimensions = job.pooling.dimensions or None
        self._rows: NDArray[Any] | None = None  # [tokens, dimensions] for ALL; else [1, dimensions], reduced so far

    def outputs(self, start: int, stop: int) -> range:
        if self._method == Pooling.CLS:
            return range(start, 1)
        if self._method == Pooling.LAST:
            return range(max(start, self.target - 1), stop)
        return range(start, stop)

    def read(self, position: int, state: Floats) -> None:
        row = state[None, : self._dimensions]
        if self._method == Pooling.ALL:
            if self._rows is None:
                self._rows = np.empty((self.target, row.shape[1]), np.float32)
            self._rows[position] = self._normalized(row)
        elif self._rows is None:
            self._rows = row.astype(np.float64 if self._method == Pooling.MEAN else row.dtype)
        else:
            (np.add if self._method == Pooling.MEAN else np.maximum)(self._rows, row, out=self._rows)
        self.finished = self._method == Pooling.CLS or position == self.target - 1

    def take_embedding(self, head: ClassifierHead | None = None) -> Embedding:
        """Once it has finished without an error."""
        rows, self._rows = self._rows, None
        assert rows is not None
        if not np.isfinite(rows).all():
            raise CleaveError("The hidden states hold NaN or infinity: the model or its adapter is at fault.")
        if head is not None:
            outputs = head(rows[0], activate=self.job.pooling.normalize)
            return Embedding(values=outputs, dimensions=len(outputs), label=head.labels[outputs.argmax()])
        if self._method != Pooling.ALL:
            rows = self._normalized(rows / self.target if self._method == Pooling.MEAN else rows)
        # Field 1, of packed floats: parsed in one copy, where Python floats would take eight times the memory.
        width, values = rows.shape[1], rows.astype("<f4", copy=False)
        embedding = Embedding.FromString(b"".join([b"\x0a", _varint(values.nbytes), values.data]))
        embedding.dimensions = width
        return embedding

    def _normalized(self, row: NDArray[Any]) -> NDArray[Any]:
        if self.job.pooling.normalize:
            row = row / np.maximum(np.linalg.norm(row, axis=1, keepdims=True), 1e-12)
        return row


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
