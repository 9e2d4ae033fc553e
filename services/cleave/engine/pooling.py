"""A sequence whose hidden states become an embedding."""

from collections.abc import Callable

import numpy as np

from cleave.engine.sequence import Sequence
from cleave.ops.base import Floats
from cleave.v1.inference_pb2 import Embedding, Pooling
from cleave.v1.job_pb2 import Job


class Pooled(Sequence):
    reads_logits = False
    enters_cache = False  # nothing would ever match it, and it would push out prefixes that do

    def __init__(self, job: Job, listener: Callable[["Pooled"], None]) -> None:
        super().__init__(job, list(job.token_ids), listener)
        self.pinned = True  # a replay would read its rows twice
        self._method = job.pooling.method
        self._dimensions = job.pooling.dimensions or None
        self._rows: list[Floats] = []

    def outputs(self, start: int, stop: int) -> range:
        if self._method == Pooling.CLS:
            return range(start, 1)
        if self._method == Pooling.LAST:
            return range(max(start, self.target - 1), stop)
        return range(start, stop)

    def read(self, position: int, output: Floats) -> bool:
        self._rows.append(output[: self._dimensions])
        return True

    def take_embedding(self) -> Embedding:
        """Once nothing remains to compute."""
        rows, self._rows = np.stack(self._rows), []
        if self._method == Pooling.MEAN:
            rows = rows.mean(axis=0, keepdims=True, dtype=np.float64)
        elif self._method == Pooling.MAX:
            rows = rows.max(axis=0, keepdims=True)
        if self.job.pooling.normalize:
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return Embedding(values=rows.ravel().tolist(), dimensions=rows.shape[1])
