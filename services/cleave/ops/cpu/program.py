"""A list of kernel instructions, with the buffers that they work in."""

import struct
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from cleave.ops.base import Batch, Rotary
from cleave.ops.cpu.batch import Bounds, batch_record
from cleave.ops.cpu.instructions import INSTRUCTION_WORDS, OPERATIONS, BatchRecord
from cleave.ops.cpu.memory import CpuTensor, Region, RowCount, encode
from cleave.ops.cpu.team import Team

_NUMBERS = {operation: struct.pack("q", number) for number, operation in enumerate(OPERATIONS)}


class Program:
    """It takes batches of up to `capacity` rows; with None, it is run once, on the batch that it is given."""

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = capacity
        self.cos_sin: dict[Rotary, CpuTensor] = {}  # the layers share each RoPE's cosines and sines
        self.bounds = Bounds()
        self._records: list[tuple[Any, ...]] = []
        self._calls: list[tuple[int, Callable[[], None]]] = []  # each after so many records
        self._code: Region | None = None
        self._free: defaultdict[int, list[Region]] = defaultdict(list)
        self._batch_words: Region | None = None
        self._batch: Batch | None = None

    def emit(self, record: tuple[Any, ...]) -> None:
        self._records.append(record)

    def call(self, function: Callable[[], None]) -> None:
        """Python that runs between the instructions before it and those after."""
        self._calls.append((len(self._records), function))

    def buffer(self, count: RowCount, width: int) -> CpuTensor:
        """Its memory is reused by later instructions once nothing refers to the tensor."""
        floats = count.most * width
        if self.capacity is None:
            return CpuTensor(Region.allocate(floats), count, (width,))
        free = self._free[floats]
        tensor = CpuTensor(free.pop() if free else Region.allocate(floats), count, (width,))
        weakref.finalize(tensor, free.append, tensor.memory)
        return tensor

    def words(self, count: int) -> CpuTensor:
        return self.buffer(RowCount.exactly(count), 2)

    def place(self, batch: Batch) -> Region:
        """Where the kernels find the batch."""
        if self._batch_words is None:
            self._batch_words, self._batch = Region.of_array(array("q", [0] * len(BatchRecord._fields))), batch
        return self._batch_words

    def rows(self, batch: Batch) -> RowCount:
        return self._count(batch, "rows", len(batch.positions))

    def output_rows(self, batch: Batch) -> RowCount:
        return self._count(batch, "output_count", len(batch.output_rows))

    def run(self, team: Team, batch: Batch | None = None) -> None:
        if self._code is None:
            size = 8 * INSTRUCTION_WORDS
            code = b"".join((_NUMBERS[type(record)] + encode(record)).ljust(size, b"\0") for record in self._records)
            self._code = Region.of_array(array("q", code))
        if self._batch_words is not None and (batch := batch or self._batch):
            record = batch_record(batch, self.bounds)  # keeps the arrays alive through the run
            self._batch_words.owner[:] = array("q", encode(record))
        self._batch = None
        done = 0
        for end, function in self._calls:
            team.run(self._code.word(done * INSTRUCTION_WORDS), end - done)
            function()
            done = end
        team.run(self._code.word(done * INSTRUCTION_WORDS), len(self._records) - done)

    def _count(self, batch: Batch, field: str, rows: int) -> RowCount:
        word = self.place(batch).word(BatchRecord._fields.index(field))
        return RowCount.exactly(rows) if self.capacity is None else RowCount(word, self.capacity)
