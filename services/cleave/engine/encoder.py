"""The engine for models that read each sequence whole and keep no KV."""

from bisect import insort
from contextlib import suppress

import numpy as np

from cleave.checkpoint.source import Checkpoint
from cleave.engine.base import Engine
from cleave.engine.batches import make_batch
from cleave.engine.sequence import Chunk, Sequence
from cleave.models.base import Encoder
from cleave.ops.base import Tensors
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Load


class EncoderEngine(Engine):
    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, fingerprint: str, model: Encoder, tensors: Tensors
    ) -> None:
        super().__init__(checkpoint, fingerprint)
        self._settings = settings
        self._model = model
        self._tensors = tensors
        self._waiting: list[Sequence] = []  # by rank

    def add(self, sequence: Sequence) -> None:
        insort(self._waiting, sequence, key=lambda other: other.rank)

    def remove(self, sequence: Sequence) -> None:
        if sequence.remaining:
            with suppress(ValueError):
                self._waiting.remove(sequence)

    def step(self) -> bool:
        chunks: list[Chunk] = []
        budget = self._settings.max_num_batched_tokens
        for sequence in self._waiting[: self._settings.max_num_seqs]:
            budget -= sequence.target
            if chunks and budget < 0:  # a sequence cannot be cut, so the first goes whatever its length
                break
            chunks.append(Chunk(sequence, 0, sequence.token_ids))
        if not chunks:
            return False
        batch = make_batch(chunks, [range(chunk.stop) for chunk in chunks], [[] for _ in chunks])
        hidden = np.array(self._tensors.to_numpy(self._model.forward(batch)))
        del self._waiting[: len(chunks)]
        for chunk, first in zip(chunks, batch.starts, strict=False):
            sequence = chunk.sequence
            for position in sequence.outputs(0, chunk.stop):
                sequence.read(position, hidden[first + position])
            sequence.computed = chunk.stop
            sequence.listener(sequence)
        return True

    def load(self) -> Load:
        return Load(queued_tokens=sum(sequence.target for sequence in list(self._waiting)))
