"""The engine for causal models: continuous batching over a paged KV cache."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from cleave.checkpoint.source import Checkpoint
from cleave.engine.base import Engine, contain
from cleave.engine.batches import Media, make_batch
from cleave.engine.scheduler import Scheduler
from cleave.engine.sequence import Chunk, Sequence
from cleave.kv.memory import KVMemory
from cleave.kv.pool import BlockPool
from cleave.models.base import Decoder
from cleave.ops.base import Floats, Tensors
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Load

_LOGIT_ROWS = 64  # at a time: a row is as wide as the vocabulary


class PagedEngine(Engine):
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        fingerprint: str,
        model: Decoder,
        tensors: Tensors,
        memory: KVMemory,
    ) -> None:
        super().__init__(checkpoint, fingerprint)
        self.memory = memory
        self.scheduler = Scheduler(settings, BlockPool(memory.blocks), memory.copy_block)
        self._model = model
        self._tensors = tensors
        self._cache = tensors.kv_cache(memory.own, model.layout)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> bool:
        preemptions = self.scheduler.preemptions
        moved = self._admit()
        chunks = self.scheduler.schedule()
        media = [self._media(chunk) for chunk in chunks]
        if sound := [index for index, chunk in enumerate(chunks) if chunk.sequence.error is None]:
            self._run([chunks[index] for index in sound], [media[index] for index in sound])
        for chunk in chunks:
            chunk.sequence.listener(chunk.sequence)
        return bool(moved or chunks) or self.scheduler.preemptions > preemptions

    def load(self) -> Load:
        scheduler, pool = self.scheduler, self.scheduler.pool
        return Load(
            queued_tokens=sum(
                s.remaining for s in scheduler.waiting + scheduler.running if s.origin is None and s.remaining > 1
            ),
            blocks_held=pool.held,
            blocks_cached=pool.cached,
            blocks_total=pool.total,
            preemptions=scheduler.preemptions,
        )

    def _admit(self) -> bool:
        moved = self.scheduler.admit()
        for sequence in moved:
            sequence.listener(sequence)
        return bool(moved)

    def _advance(self, chunk: Chunk, stop: int) -> None:
        """The chunk has run, and its KV up to `stop` is to be kept."""
        sequence = chunk.sequence
        sequence.work += max(0, min(chunk.stop, len(sequence.job.token_ids)) - chunk.start)
        self.scheduler.advance(sequence, stop)

    def _media(self, chunk: Chunk) -> Media:
        if (pictures := chunk.sequence.pictures) is None:
            return []
        try:
            return list(pictures.embeddings(chunk.start, chunk.stop, self._model.encode_media))
        except Exception as error:
            chunk.sequence.error = contain(error)
            return []

    def _run(self, chunks: list[Chunk], media: list[Media]) -> None:
        outputs = [chunk.sequence.outputs(chunk.start, chunk.stop) for chunk in chunks]
        batch = make_batch(chunks, outputs, media)
        hidden = np.array(self._tensors.to_numpy(self._model.forward(batch, self._cache)))
        as_logits = np.array(
            [c.sequence.reads_logits for c, some in zip(chunks, outputs, strict=True) for _ in some], bool
        )
        logits, states = self._logits(hidden[as_logits]), iter(hidden[~as_logits])
        for chunk, positions in zip(chunks, outputs, strict=True):
            sequence, stop = chunk.sequence, chunk.stop
            rows = islice(logits if sequence.reads_logits else states, len(positions))
            for position, row in zip(positions, rows, strict=True):
                try:
                    if position < stop and not sequence.read(position, row):
                        stop = position + 1
                except Exception as error:
                    sequence.error, stop = contain(error), chunk.start
            self._advance(chunk, stop)

    def _logits(self, hidden: Floats) -> Iterator[Floats]:
        """Row by row. A row is good until the next is asked for."""
        for first in range(0, len(hidden), _LOGIT_ROWS):
            rows = self._tensors.from_numpy(hidden[first : first + _LOGIT_ROWS])
            yield from self._tensors.to_numpy(self._model.logits(rows))
