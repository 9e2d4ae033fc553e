"""The engine for a device that samples by itself, which is given its next step while one runs."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from cleave.checkpoint.source import Checkpoint
from cleave.engine.base import contain
from cleave.engine.batches import make_batch
from cleave.engine.paged import PagedEngine
from cleave.engine.sequence import Chunk
from cleave.kv.memory import KVMemory
from cleave.models.base import Decoder
from cleave.ops.base import Batch, DeviceSampler, Ops, Tensor
from cleave.ops.sampling import Ask, Drawn
from cleave.settings import Settings

# A step with guesses makes the device wait for the host. Every stream pays for that, and only the guessing one gains.
_GUESSES_AMONG = 2


@dataclass(slots=True)
class _Share:
    """A chunk on the device."""

    chunk: Chunk
    positions: range  # whose outputs it reads
    first_row: int  # of the step's outputs
    stop: int  # where its sound KV ends, as far as is known


_Question = tuple[_Share, int]  # and a position in it
_Answers = tuple[list[_Question], Callable[[], list[Drawn | Exception]]]


@dataclass
class _Step:
    shares: list[_Share]
    batch: Batch
    hidden: Tensor
    wait: Callable[[], None]  # for its forward pass
    guessing: bool
    logits: dict[int, Tensor] = field(default_factory=dict)  # by first row, where guesses may need them again
    answers: deque[_Answers] = field(default_factory=deque)


class AheadEngine(PagedEngine):
    """A call of `step` queues one forward pass, reads the step before it, and then queues the new one's sampling.

    So the forward pass needs no token from the host, the sampling rules know every token, and both are prepared while
    the device is busy. A sequence's `computed` moves, its blocks enter the cache, and its listener hears, only when
    the step has run. One that ends or is preempted meanwhile gives up its blocks at once: whatever writes to them next
    must come after the device's work so far.
    """

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        fingerprint: str,
        model: Decoder,
        ops: Ops,
        memory: KVMemory,
        sampler: DeviceSampler,
    ) -> None:
        super().__init__(settings, checkpoint, fingerprint, model, ops.tensors, memory)
        self.looks_ahead = True  # else each step is read before the next is scheduled, which is there to compare with
        self.scheduler.guesses_among = _GUESSES_AMONG
        self._ops = ops
        self._sampler = sampler
        self._flying: _Step | None = None
        if checkpoint.config.generates:
            self._compile_head()

    def step(self) -> bool:
        # Until guesses are judged, nobody knows at which positions the next step begins.
        landed = self._flying is not None and self._flying.guessing and self._land()
        preemptions = self.scheduler.preemptions
        moved = self._admit()
        chunks = self.scheduler.schedule()
        step = self._forward(chunks)
        landed = self._land() or landed
        if step is not None:
            self._take_off(step)
            if not self.looks_ahead:
                self._land()
        return landed or moved or bool(chunks) or self.scheduler.preemptions > preemptions

    def _compile_head(self) -> None:
        """Its kernels go by the number of rows, and no stream is to wait for a compiler."""
        for power in range(self._sampler.rows.bit_length()):
            hidden = np.zeros((1 << power, self.checkpoint.config.hidden_size), np.float32)
            self._tensors.to_numpy(self._model.logits(self._tensors.from_numpy(hidden)))

    def _forward(self, chunks: list[Chunk]) -> _Step | None:
        shares, media, rows = [], [], 0
        for chunk in chunks:
            sequence, pictures = chunk.sequence, self._media(chunk)
            if sequence.error is not None:
                sequence.flying = None
                sequence.listener(sequence)
                continue
            positions = sequence.outputs(chunk.start, chunk.stop)
            shares.append(_Share(chunk, positions, rows, chunk.stop))
            media.append(pictures)
            rows += len(positions)
        if not shares:
            return None
        batch = make_batch([share.chunk for share in shares], [share.positions for share in shares], media)
        hidden = self._model.forward(batch, self._cache)
        guessing = any(share.chunk.sequence.room and len(share.positions) > 1 for share in shares)
        return _Step(shares, batch, hidden, self._sampler.fence(), guessing)

    def _take_off(self, step: _Step) -> None:
        """Queues what is to be made of the step's outputs, for the sequences that the last step has not ended."""
        questions: list[_Question] = []
        states, slots = None, iter(range(self._sampler.slots))
        for share in step.shares:
            chunk, sequence = share.chunk, share.chunk.sequence
            if not sequence.admitted or sequence.error is not None:
                continue
            sequence.flying = chunk
            if not share.positions:
                continue
            if not sequence.reads_logits:
                states = np.array(self._tensors.to_numpy(step.hidden)) if states is None else states
                for row, position in enumerate(share.positions, share.first_row):
                    sequence.read(position, states[row])
            elif not sequence.room:
                questions += [(share, position) for position in share.positions]
            else:
                questions.append((share, share.positions[0]))
                if sequence.room > 1 and (slot := next(slots, None)) is not None:
                    chunk.drawing = -1 - slot
        self._ask(step, questions)
        self._flying = step

    def _ask(self, step: _Step, questions: list[_Question]) -> None:
        size, vocab_size = self._sampler.rows, self.checkpoint.config.vocab_size
        pieces: dict[int, tuple[list[_Question], list[Ask]]] = {}  # by first row: a row is as wide as the vocabulary
        for share, position in questions:
            chunk = share.chunk
            try:
                rules = chunk.sequence.rules(position, vocab_size)
            except Exception as error:
                chunk.sequence.error = contain(error)
                continue
            piece, row = divmod(share.first_row + position - share.positions.start, size)
            asked, asks = pieces.setdefault(piece * size, ([], []))
            asked.append((share, position))
            asks.append(Ask(row, rules, -1 if chunk.drawing is None else -1 - chunk.drawing))
        for first, (asked, asks) in pieces.items():
            logits = step.logits[first] if first in step.logits else self._logits_from(step, first)
            if step.guessing:
                step.logits[first] = logits
            step.answers.append((asked, self._sampler.begin(logits, asks)))

    def _logits_from(self, step: _Step, first: int) -> Tensor:
        hidden, rows, size = step.hidden, len(step.batch.output_rows), self._sampler.rows
        if rows > size:
            piece = np.arange(first, min(first + size, rows), dtype=np.int32)
            hidden = self._ops.outputs(hidden, replace(step.batch, output_rows=piece))
        return self._model.logits(hidden)

    def _land(self) -> bool:
        """Waits for the flying step, if there is one, and hands its results to the sequences that still want them."""
        step, self._flying = self._flying, None
        if step is None:
            return False
        step.wait()
        while step.answers:
            questions, answers = step.answers.popleft()
            # The rules for the row after a right guess depend on that guess, so such rows go one at a time.
            self._ask(step, [each for each in map(self._hand_over, questions, answers()) if each is not None])
        shares = [share for share in step.shares if share.chunk.sequence.flying is share.chunk]
        for share in shares:
            share.chunk.sequence.flying = None
            self._advance(share.chunk, share.stop if share.chunk.sequence.error is None else share.chunk.start)
        for share in shares:
            share.chunk.sequence.listener(share.chunk.sequence)
        return True

    def _hand_over(self, question: _Question, answer: Drawn | Exception) -> _Question | None:
        """Gives the question that this answer opens, if any."""
        share, position = question
        sequence = share.chunk.sequence
        if sequence.flying is not share.chunk or sequence.error is not None:
            return None
        try:
            if isinstance(answer, Exception):
                raise answer
            if not sequence.accept(answer):
                share.stop = position + 1
        except Exception as error:
            sequence.error = contain(error)
            return None
        return (share, position + 1) if sequence.room and position + 1 < share.stop else None
