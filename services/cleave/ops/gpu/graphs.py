"""A forward pass as CUDA graphs, one for each capture size. A step is then one copy and one launch."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from cleave.ops.base import Batch
from cleave.ops.device import Buffer, Device, Event, Launch
from cleave.ops.gpu.driver.arguments import Pointer, Tiles
from cleave.ops.gpu.queue import Fill, GridRows, LaunchQueue
from cleave.ops.gpu.tensors import GpuTensor

_STEPS_IN_FLIGHT = 3  # that may be queued before the host waits
_SECTION_WORDS = 1 << 16  # and `_WORDS_PER_ROW` more for each row
_WORDS_PER_ROW = 64
_TABLE_WORDS = 1 << 22  # 256 sequences of 262,144 tokens; for more, the graphs are recorded again


def capture_sizes(most: int) -> list[int]:
    """Rows: powers of two while reading the weights takes the time, and then steps that waste an eighth at most."""
    counts = [1]
    while (last := counts[-1]) < most:
        counts.append(last + min(last, max(64, 1 << last.bit_length() >> 4)))
    return counts


class _Lease:
    """Scratch memory that a recording may use again once nothing in Python refers to it."""

    def __init__(self, buffer: Buffer, idle: list[Buffer]) -> None:
        self.buffer, self._idle = buffer, idle

    def __del__(self) -> None:
        self._idle.append(self.buffer)


def _unleased(value: Any) -> Any:
    if isinstance(value, Tiles):
        return replace(value, pointer=_unleased(value.pointer))
    if isinstance(value, Pointer):
        return Pointer(_unleased(value.buffer), value.kind)
    if isinstance(value, Buffer) and isinstance(value.owner, _Lease):
        return Buffer(value.address, value.size, value.owner.buffer.owner)
    return value


class _GraphInputs:
    """Carries a batch's numbers to the GPU. Sections are laid downward from `middle` and the tables upward."""

    def __init__(self, device: Device, rows: int, table_words: int) -> None:
        self.middle, self.table_words = _SECTION_WORDS + _WORDS_PER_ROW * rows, table_words
        self.buffer = device.allocate(4 * (self.middle + table_words))
        self._stream = device.main
        stages = [device.pinned(self.buffer.size) for _ in range(_STEPS_IN_FLIGHT)]
        self._stages = deque((stage, stage.view(np.int32)) for stage in stages)
        self._copies: deque[Event] = deque()

    def send(self, sections: list[tuple[int, Fill]], batch: Batch) -> None:
        if len(self._copies) == _STEPS_IN_FLIGHT:
            self._copies.popleft().wait()
        self._stages.rotate()
        stage, words = self._stages[0]
        low, high = self.middle, self.middle
        for start, fill in sections:
            numbers = fill(batch).ravel()
            words[start : start + len(numbers)] = numbers
            low, high = min(low, start), max(high, start + len(numbers))
        self._stream.copy(self.buffer.part(4 * low), stage.part(4 * low, 4 * (high - low)))
        self._copies.append(self._stream.mark())


class _Recording(LaunchQueue):
    def __init__(self, device: Device, rows: int, inputs: _GraphInputs, scratch: list[Buffer]) -> None:
        super().__init__(device)
        self.sections: list[tuple[int, Fill]] = []
        self.calls: list[Launch | Callable[[], None]] = []
        self._rows, self._inputs, self._low = rows, inputs, inputs.middle
        self._scratch, self._idle = scratch, list(scratch)

    def rows(self, batch: Batch) -> GridRows:
        return GridRows(self._rows, self.numbers(batch, "rows", 1, lambda batch: np.array(len(batch.positions))))

    def output_rows(self, batch: Batch) -> GridRows:
        return GridRows(
            self._rows, self.numbers(batch, "output rows", 1, lambda batch: np.array(len(batch.output_rows)))
        )

    def numbers(self, batch: Batch, key: Hashable, most: int | None, fill: Fill) -> Pointer:
        def reserve() -> Pointer:
            self._low -= -(-(most or 0) // 4) * 4
            start = self._inputs.middle if most is None else self._low
            self.sections.append((start, fill))
            return Pointer(self._inputs.buffer.part(4 * start), "i32")

        pointer: Pointer = self.once(batch, key, reserve)
        return pointer

    def launch(self, launch: Launch) -> None:
        self.calls.append(replace(launch, arguments={name: _unleased(x) for name, x in launch.arguments.items()}))

    def exchange(self, call: Callable[..., None], *buffers: Buffer) -> None:
        self.calls.append(partial(call, *map(_unleased, buffers)))

    def _allocate(self, size: int) -> Buffer:
        if fitting := [buffer for buffer in self._idle if buffer.size >= size]:
            self._idle.remove(buffer := min(fitting, key=lambda buffer: buffer.size))
        else:
            self._scratch.append(buffer := self.device.allocate(size))
        return Buffer(buffer.address, size, _Lease(buffer, self._idle))


class _Graph:
    """Calls among ranks cut it in pieces."""

    def __init__(self, recording: _Recording, result: GpuTensor) -> None:
        self.sections, self.width, self.result = recording.sections, result.width, _unleased(result.exactly("fp32"))
        self.pieces: list[Callable[[], None]] = []
        for launches, run in groupby(recording.calls, lambda call: isinstance(call, Launch)):
            calls: list[Any] = list(run)
            self.pieces += [recording.device.main.graph(calls)] if launches else calls


class Graphs:
    """They share their scratch memory, so a result lasts only until the next step runs."""

    def __init__(self, device: Device, most_rows: int, forward: Callable[[LaunchQueue, Batch], GpuTensor]) -> None:
        self._device, self._forward = device, forward
        self._at_once = LaunchQueue(device)
        self._sizes = capture_sizes(most_rows)
        self._graphs: list[_Graph] = []
        self._inputs: _GraphInputs | None = None

    def __call__(self, batch: Batch) -> GpuTensor:
        index = bisect_left(self._sizes, len(batch.positions))
        if batch.media is not None or index == len(self._sizes):
            result = self._forward(self._at_once, batch)
            result.exactly("fp32")
            return result
        if self._inputs is None or batch.block_tables.size > self._inputs.table_words:
            self._inputs = self._record(batch)
        graph = self._graphs[index]
        self._inputs.send(graph.sections, batch)
        for piece in graph.pieces:
            piece()
        return GpuTensor.holding(self._at_once, GridRows(len(batch.output_rows)), graph.width, graph.result)

    def _record(self, batch: Batch) -> _GraphInputs:
        """All of them at once, so that no later step waits for a compiler."""
        device = self._device
        device.main.mark().wait()  # steps that are still queued read the old inputs
        self._graphs = []
        inputs = _GraphInputs(device, self._sizes[-1], max(_TABLE_WORDS, 2 * batch.block_tables.size))
        scratch: list[Buffer] = []
        recorded = []
        for rows in reversed(self._sizes):
            recording = _Recording(device, rows, inputs, scratch)
            result = self._forward(recording, batch)
            result.exactly("fp32")
            recorded.append((recording, result))
        device.prepare([call for recording, _ in recorded for call in recording.calls if isinstance(call, Launch)])
        self._graphs = [_Graph(*each) for each in reversed(recorded)]
        return inputs
