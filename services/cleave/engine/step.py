"""One engine step on the device: a forward pass, the sampling of its outputs, and verifying its draft tokens."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from cleave.engine.batches import adapter_runs, make_batch
from cleave.engine.sequence import Chunk, Sequence
from cleave.models.base import Decoder
from cleave.ops.base import Batch, DeviceSampler, Floats, Ops, Tensor
from cleave.ops.sampling import Ask, Drawn
from cleave.v1.preprocessor_pb2 import Pixels

_Row = tuple[Chunk, int, int]  # with its position in the sequence, and its place among the step's outputs


@dataclass
class ModelRunner:
    model: Decoder
    ops: Ops
    cache: Tensor
    sampler: DeviceSampler
    vocab_size: int
    adapter_slots: Mapping[Sequence, int]

    def encode_media(self, sequence: Sequence, pixels: Pixels) -> Floats:
        if (slot := self.adapter_slots.get(sequence)) is None:
            return self.model.encode_media(pixels)
        with self.model.lora.applying(slot):
            return self.model.encode_media(pixels)


class Step:
    """Making one launches the forward pass. Then `sample`, before the next is made, and `collect`."""

    def __init__(self, runner: ModelRunner, chunks: list[Chunk]) -> None:
        if slots := runner.adapter_slots:  # neighbours share one reading of their adapter
            chunks = sorted(chunks, key=lambda chunk: slots.get(chunk.sequence, -1))
        sampled = [chunk for chunk in chunks if chunk.sequence.reads_logits]  # first, so that the head skips the others
        self.chunks = sampled + [chunk for chunk in chunks if not chunk.sequence.reads_logits]
        self.speculates = any(chunk.drafts for chunk in chunks)
        self._runner = runner
        self._slots = [slots.get(chunk.sequence) for chunk in sampled] if slots else []
        self._outputs = [chunk.sequence.outputs(chunk.start, chunk.stop) for chunk in self.chunks]
        self._first_rows = [0, *accumulate(map(len, self._outputs))]
        self._logit_rows = self._first_rows[len(sampled)]
        self._logits: dict[int, Tensor] = {}  # by first row, where draft tokens may need them again
        self._answers: deque[tuple[list[_Row], Callable[[], list[Drawn | Exception]]]] = deque()
        self._hidden = self._forward()
        self._wait = runner.sampler.fence()

    def sample(self) -> None:
        """Queues what is to be made of the outputs, for the sequences that still have their chunk in flight."""
        rows: list[_Row] = []
        states, slots = None, iter(range(self._runner.sampler.slots))
        for chunk, positions, first_row in zip(self.chunks, self._outputs, self._first_rows, strict=False):
            sequence = chunk.sequence
            if sequence.in_flight is not chunk or not positions:
                continue
            if not sequence.reads_logits:
                states = self._runner.ops.tensors.to_numpy(self._hidden) if states is None else states
                for row, position in enumerate(positions, first_row):
                    sequence.read(position, states[row])
            elif not (room := sequence.room):
                rows += [(chunk, position, row) for row, position in enumerate(positions, first_row)]
            else:
                rows.append((chunk, positions[0], first_row))
                if room > 1 and (slot := next(slots, None)) is not None:
                    chunk.placeholder = -1 - slot
        self._ask(rows)

    def collect(self) -> None:
        """Waits for the device, and gives each sequence its tokens. Cuts each chunk to the tokens that it keeps."""
        self._wait()
        while self._answers:
            rows, answers = self._answers.popleft()
            # The rules for a draft token's row depend on that token, so such rows go one at a time.
            self._ask([row for row in map(_verify, rows, answers()) if row is not None])

    def _forward(self) -> Tensor:
        runner = self._runner
        return runner.model.forward(make_batch(self.chunks, self._outputs, runner.adapter_slots), runner.cache)

    def _ask(self, rows: list[_Row]) -> None:
        sampler = self._runner.sampler
        pieces: dict[int, tuple[list[_Row], list[Ask]]] = {}  # by first row: a row is as wide as the vocabulary
        for row in rows:
            chunk, position, place = row
            try:
                rules = chunk.sequence.rules(position, self._runner.vocab_size)
            except Exception as error:
                chunk.sequence.fail(error)
                continue
            asked, asks = pieces.setdefault(place - place % sampler.rows, ([], []))
            asked.append(row)
            asks.append(Ask(place % sampler.rows, rules, -1 if chunk.placeholder is None else -1 - chunk.placeholder))
        for first, (asked, asks) in pieces.items():
            logits = self._logits[first] if first in self._logits else self._logits_from(first)
            if self.speculates:
                self._logits[first] = logits
            self._answers.append((asked, sampler.begin(logits, asks)))

    def _logits_from(self, first: int) -> Tensor:
        hidden, rows = self._hidden, self._first_rows[-1]
        if (stop := min(first + self._runner.sampler.rows, self._logit_rows)) - first < rows:
            piece = replace(Batch.of_rows(rows), output_rows=np.arange(first, stop, dtype=np.int32))
            hidden = self._runner.ops.outputs(hidden, piece)
        starts = [min(max(row, first), stop) - first for row in self._first_rows[: len(self._slots) + 1]]
        return self._runner.model.logits(hidden, adapter_runs(self._slots, starts))


def _verify(row: _Row, answer: Drawn | Exception) -> _Row | None:
    """Hands over a row's token. If that is the draft token which comes next, gives its row; else drops the rest."""
    chunk, position, place = row
    sequence = chunk.sequence
    if sequence.in_flight is not chunk or sequence.finished:
        return None
    try:
        if isinstance(answer, Exception):
            raise answer
        sequence.accept(answer)
    except Exception as error:
        sequence.fail(error)
        return None
    if chunk.drafts and (after := position + 1 - chunk.start) < len(chunk.token_ids):
        if chunk.token_ids[after] == answer.token_id and not sequence.finished:
            return chunk, position + 1, place + 1
        del chunk.token_ids[after:]
    return None
