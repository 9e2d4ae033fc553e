"""The engine for models that read each sequence whole and keep no KV."""

from bisect import insort
from contextlib import suppress

import numpy as np

from cleave.checkpoint.source import Checkpoint
from cleave.engine.adapters.pool import AdapterPool
from cleave.engine.base import Engine, StepResult
from cleave.engine.batches import make_batch
from cleave.engine.fairness import CONSIDERED, Turns
from cleave.engine.sequence import Chunk, Sequence
from cleave.models.base import Encoder
from cleave.ops.base import Tensors
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Load


class EncoderEngine(Engine):
    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, fingerprint: str, model: Encoder, tensors: Tensors
    ) -> None:
        super().__init__(checkpoint, fingerprint, AdapterPool(settings, model))
        self._settings = settings
        self._model = model
        self._tensors = tensors
        self._waiting: list[Sequence] = []  # by rank
        self._turns = Turns()

    def add(self, sequence: Sequence) -> None:
        if not self.adapters.holds_back(sequence):
            insort(self._waiting, sequence, key=lambda other: other.rank)

    def remove(self, sequence: Sequence) -> None:
        self.adapters.release(sequence)
        if not sequence.finished:
            with suppress(ValueError):
                self._waiting.remove(sequence)

    def step(self) -> StepResult:
        for sequence in self.adapters.take_ready():
            insort(self._waiting, sequence, key=lambda other: other.rank)
        if failed := self.adapters.take_failed():
            return StepResult(failed, True)
        chunks: list[Chunk] = []
        budget = self._settings.max_num_batched_tokens
        for sequence in self._order(budget)[: self._settings.max_num_seqs]:
            budget -= sequence.target
            if chunks and budget < 0:  # a sequence cannot be cut, so the first goes whatever its length
                break
            chunks.append(Chunk(sequence, 0, sequence.token_ids))
            self._turns.charge(sequence, sequence.target)
        if not chunks:
            return StepResult([], False)
        batch = make_batch(chunks, [range(chunk.stop) for chunk in chunks], self.adapters.slots)
        second = [chunk.stop - chunk.sequence.job.second_segment for chunk in chunks]  # where each pair's begins
        segment_ids = (batch.positions >= np.repeat(second, np.diff(batch.starts))).astype(np.int32)
        with self._model.lora.applying(batch):
            hidden = self._tensors.to_numpy(self._model.forward(batch, segment_ids))
        for chunk, first in zip(chunks, batch.starts, strict=False):
            self._waiting.remove(sequence := chunk.sequence)
            for position in sequence.outputs(0, chunk.stop):
                sequence.read(position, hidden[first + position])
        return StepResult([chunk.sequence for chunk in chunks], True)

    def load(self) -> Load:
        return Load(queued_tokens=sum(sequence.target for sequence in list(self._waiting)))

    def _order(self, budget: int) -> list[Sequence]:
        """A caller's first in rank leads once it has been overtaken by three times its length."""
        callers = self._turns.order(self._waiting[:CONSIDERED], budget)
        for own in callers[:1]:
            first = min(own, key=lambda sequence: sequence.rank)
            if first.overtaken >= 3 * first.target:
                own.insert(0, own.pop(own.index(first)))
            first.overtaken += budget
        return [sequence for own in callers for sequence in own]
