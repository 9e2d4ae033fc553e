"""Applies sampling rules on the GPU: one copy of orders goes up, and only tokens and scores come back."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleave.errors import StartupError
from cleave.ops.base import DeviceSampler, Floats, Tensor
from cleave.ops.device import Buffer, Device, Event, Launch
from cleave.ops.gpu.driver.arguments import Pointer, next_power_of_2
from cleave.ops.gpu.driver.compiler import annotations
from cleave.ops.gpu.kernels import sampling as kernels
from cleave.ops.sampling import NEGLIGIBLE, Ask, Drawn, Mask, Rules, Table, TokenIds, certain
from cleave.v1.decode_pb2 import Scores

_TILE = 2048  # tokens
_WORD = 8  # bytes
_LAST_ID: int = kernels.LAST_ID.value
_RESULT_WORDS: int = kernels.RESULT_WORDS.value
_WARPS = {kernels.survey: 16, kernels.draw: 16, kernels.report: 16}  # these have one program for a whole row


class _Order(NamedTuple):
    """As the kernels number the fields."""

    source: int = 0
    row: int = 0
    bias: int = 0
    factors: int = 0
    penalties: int = 0
    mask: int = -1
    scale: float = 0
    floor: float = -math.inf  # a scaled logit below it has no weight
    top_k: int = 0
    top_p: float = 1
    uniform: float = 0
    forced: int = -1
    replaced: int = -1
    replaced_count: int = 0
    replacement: int = 0
    slot: int = -1


_NOTHING = _Order()


class _Upload:
    """All that goes up for one call: an order to draw for each row, an order to score for each, and attachments."""

    def __init__(self, rows: int) -> None:
        self.draws, self.scores = [_NOTHING] * rows, [_NOTHING] * rows
        self.words = 2 * rows * len(_NOTHING)
        self.attachments: list[tuple[int, NDArray[np.uint8]]] = []
        self.addresses: list[int] = []  # of the tables' entries that change
        self.values: list[float] = []
        self.buffers: list[Buffer] = []  # kept until the kernels are queued

    def attach(self, array: NDArray[Any]) -> int:
        offset = self.words
        self.attachments.append((offset, array.reshape(-1).view(np.uint8)))
        self.words += -(-array.nbytes // _WORD)
        return offset

    def write(self, memory: NDArray[np.uint8]) -> None:
        orders = self.draws + self.scores if any(order.source for order in self.scores) else self.draws
        memory.view(np.float64)[: len(orders) * len(_NOTHING)] = [field for order in orders for field in order]
        for offset, data in self.attachments:
            memory[offset * _WORD : offset * _WORD + len(data)] = data


class GpuSampler(DeviceSampler):
    rows = 128

    def __init__(self, device: Device, buffer: Callable[[Tensor], Buffer], drawn: Buffer, vocab_size: int) -> None:
        if vocab_size > _LAST_ID:
            raise StartupError(f"A vocabulary on a GPU may have {_LAST_ID} tokens, and this one has {vocab_size}.")
        self.slots = drawn.size // 4
        self._device, self._buffer, self._vocab_size = device, buffer, vocab_size
        self._tile = tile = min(_TILE, max(next_power_of_2(vocab_size), 64))
        self._tiles = -(-vocab_size // tile)
        tiles = next_power_of_2(self._tiles)
        self._adjusted = device.allocate(self.rows * vocab_size * 4)
        self._orders = device.allocate(1 << 16)
        self._every: Mask = np.packbits(np.ones(vocab_size, bool), bitorder="little")
        # Pinned memory, by size. None is given back, as that would wait for the whole GPU.
        self._spare: defaultdict[int, list[Buffer]] = defaultdict(list)
        self._shared = {
            "VOCAB": vocab_size,
            "TILE": tile,
            "TILES": tiles,
            "lanes": Pointer(device.allocate(self.rows * tiles * kernels.LANES.value * 8), "i64"),
            "notes": Pointer(device.allocate(self.rows * kernels.NOTE_WORDS.value * 8), "i64"),
            "masses": Pointer(device.allocate(self.rows * tiles * 4), "fp32"),
            "gathered": Pointer(device.allocate(self.rows * vocab_size * 8), "i64"),
            "drawn": Pointer(drawn, "i32"),
        }
        device.prepare(self.every_launch())

    def every_launch(self) -> list[Launch]:
        """One of each kernel, to compile."""
        some = [_Order(source=1, scale=1)]
        filling, editing = self._fill(self._adjusted, 0), self._edit(0, 1)
        return [filling, editing, *self._launches(some, some, Pointer(self._orders, "fp64"), _RESULT_WORDS)]

    def fence(self) -> Callable[[], None]:
        return self._device.main.mark().wait

    def begin(self, logits: Tensor, asks: Sequence[Ask]) -> Callable[[], list[Drawn | Exception]]:
        buffer, size, main = self._buffer(logits), self._vocab_size * 4, self._device.main
        upload, errors = _Upload(len(asks)), {}
        for index, ask in enumerate(asks):
            try:
                self._order(upload, index, ask, buffer.part(ask.row * size, size))
            except Exception as error:
                upload.draws[index], errors[index] = _Order(forced=0, slot=ask.slot), error
        edits = upload.attach(np.column_stack((upload.addresses, upload.values))) if upload.addresses else -1

        sent = -(-upload.words // 2) * 2 * _WORD
        pitch = _RESULT_WORDS + 2 * max(order.top_k for order in upload.scores)
        pinned = self._take_pinned(sent + len(asks) * pitch * _WORD)
        upload.write(pinned.view())
        if self._orders.size < sent:
            self._orders = self._device.allocate(next_power_of_2(sent))
        main.copy(self._orders, pinned.part(0, sent))
        if upload.addresses:
            main.launch(self._edit(edits, len(upload.addresses)))
        results = pinned.part(sent, len(asks) * pitch * _WORD)
        for launch in self._launches(upload.draws, upload.scores, Pointer(results, "fp64"), pitch):
            main.launch(launch)
        return partial(self._finish, main.mark(), pinned, results, [ask.rules for ask in asks], errors)

    def _order(self, upload: _Upload, index: int, ask: Ask, row: Buffer) -> None:
        rules, raw = ask.rules, row.address
        adjusted, free = raw, rules.forced is None
        if not 0 <= (token := rules.replacement if rules.forced is None else rules.forced) < self._vocab_size:
            raise IndexError(f"The token {token} is outside the vocabulary.")  # the kernels would not notice
        if rules.forced is not None:
            upload.draws[index] = _Order(forced=rules.forced, slot=ask.slot)
        else:
            processed = None
            if rules.processors:
                processed = self._device.download(row, np.float32)
                for processor in rules.processors:
                    processor(processed)
                upload.buffers.append(row := self._device.upload(processed))
            mask, adjusted = self._mask(rules, processed), row.address
            if mask is not None or rules.bias or rules.factors or rules.penalties:
                adjusted = self._adjusted.address + index * row.size
            upload.draws[index] = _Order(
                row.address,
                adjusted,
                self._table(upload, rules.bias),
                self._table(upload, rules.factors),
                self._table(upload, rules.penalties),
                -1 if mask is None else upload.attach(mask),
                rules.scale,
                math.log(max(rules.min_p, NEGLIGIBLE)),
                rules.top_k if rules.scale and 0 < rules.top_k < self._vocab_size else 0,
                rules.top_p,
                next(rules.randomness) if rules.scale else 0,
                -1,
                upload.attach(np.array(rules.replaced, np.float64)) if rules.replaced else -1,
                len(rules.replaced),
                rules.replacement,
                ask.slot,
            )
        if rules.top_logprobs is not None and (rules.raw_logprobs or free):
            scored, scale = (raw, 1) if rules.raw_logprobs else (adjusted, rules.scale or 1)
            upload.scores[index] = _Order(scored, scored, scale=scale, top_k=min(rules.top_logprobs, self._vocab_size))

    def _mask(self, rules: Rules, processed: Floats | None) -> Mask | None:
        """A model's own logits are finite, so the host can tell whether anything is left."""
        if rules.allowed is None and not len(rules.banned) and not len(rules.put_off):
            return None
        mask = self._every if rules.allowed is None else rules.allowed[: len(self._every)] & self._every
        if len(rules.banned):
            mask = _without(mask, rules.banned)
        if len(rules.put_off):
            stricter = _without(mask, rules.put_off)
            left = stricter if processed is None else stricter & np.packbits(processed != -np.inf, bitorder="little")
            return stricter if left.any() else mask
        return mask

    def _table(self, upload: _Upload, table: Table | None) -> int:
        """The address of its copy, which the upload brings up to date."""
        if table is None:
            return 0
        if table.copy is None:
            table.copy = self._device.allocate(table.values.nbytes)
            self._device.main.launch(self._fill(table.copy, table.usual))
            table.changed = np.flatnonzero(table.values != table.usual).tolist()
        address: int = table.copy.address
        upload.addresses += [address + 4 * token_id for token_id in table.changed]
        upload.values += table.values[table.changed].tolist()
        table.changed = []
        return address

    def _take_pinned(self, size: int) -> Buffer:
        size = max(next_power_of_2(size), 1 << 16)
        return self._spare[size].pop() if self._spare[size] else self._device.pinned(size)

    def _fill(self, table: Buffer, value: float) -> Launch:
        return self._launch(kernels.fill, self._tiles, table=Pointer(table, "fp32"), value=float(value))

    def _edit(self, offset: int, count: int) -> Launch:
        return self._launch(kernels.edit, -(-count // self._tile), offset=offset, count=count)

    def _launches(self, draws: list[_Order], scores: list[_Order], results: Pointer, pitch: int) -> Iterator[Launch]:
        rows = len(draws)
        yield from self._groundwork(draws, 0)
        yield self._launch(kernels.draw, rows, results=results, pitch=pitch)
        if any(order.source for order in scores):
            yield from self._groundwork(scores, rows)
            yield self._launch(kernels.report, rows, first=rows, results=results, pitch=pitch)

    def _groundwork(self, orders: list[_Order], first: int) -> Iterator[Launch]:
        if any(order.source for order in orders):
            yield self._launch(kernels.adjust, self._tiles, len(orders), first=first)
            yield self._launch(kernels.survey, len(orders), first=first)
        if any(order.scale for order in orders):
            yield self._launch(kernels.weigh, self._tiles, len(orders), first=first)

    def _launch(self, kernel: Any, *grid: int, **own: Any) -> Launch:
        known = {**self._shared, "orders": Pointer(self._orders, "fp64"), **own}
        return Launch(kernel, grid, {name: known[name] for name in annotations(kernel)}, _WARPS.get(kernel, 4))

    def _finish(
        self, done: Event, pinned: Buffer, results: Buffer, rules: list[Rules], errors: dict[int, Exception]
    ) -> list[Drawn | Exception]:
        done.wait()
        rows = results.view(np.float64).reshape(len(rules), -1).tolist()
        self._spare[pinned.size].append(pinned)
        return [errors.get(index) or self._read(row, rules[index]) for index, row in enumerate(rows)]

    def _read(self, result: list[float], rules: Rules) -> Drawn | Exception:
        token, replaced, peak, logprob, rank, count = result[:_RESULT_WORDS]
        if not math.isfinite(peak):
            return rules.fault(peak)
        scores = None
        if rules.top_logprobs is None:
            pass
        elif not rules.raw_logprobs and (replaced or rules.forced is not None):
            scores = certain(int(token), min(rules.top_logprobs, self._vocab_size))
        else:
            pairs = result[_RESULT_WORDS : _RESULT_WORDS + 2 * int(count)]
            top = sorted(zip(pairs[::2], pairs[1::2], strict=True), reverse=True)
            ids = [_LAST_ID - (int(key) & _LAST_ID) for key, _ in top]
            scores = Scores(logprob=logprob, rank=int(rank), top_ids=ids, top_logprobs=[value for _, value in top])
        return Drawn(int(token), scores, bool(replaced))


def _without(mask: Mask, token_ids: TokenIds) -> Mask:
    ids, mask = np.asarray(token_ids), mask.copy()
    np.bitwise_and.at(mask, ids >> 3, ~(1 << (ids & 7)).astype(np.uint8))
    return mask
