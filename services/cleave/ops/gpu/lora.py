"""LoRA adapters on a GPU: their layout, and the launches that add them to a matmul.

An adapter is one buffer. It begins with int32 words: four for each layer (its groups of ranks, where its `a` lies, its
number of updates, and the word at which those begin), then five for each update (its first output, its outputs, its
first rank, its rank, and where its `b` lies). The matrices follow in bfloat16, padded to groups of ranks and of inputs.
Their places count in groups too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from cleave.ops.base import RANK_GROUP, Batch, Floats, Lora, LowRank, padded_rank
from cleave.ops.checks import adapter_tiles
from cleave.ops.device import Buffer, Device, Launch
from cleave.ops.gpu.driver.arguments import Pointer, cdiv
from cleave.ops.gpu.kernels.lora import expand, shrink
from cleave.ops.gpu.kernels.rows import select
from cleave.ops.gpu.matmul import LazyMatmul
from cleave.ops.gpu.queue import LaunchQueue
from cleave.ops.gpu.tensors import GpuTensor

_TILE_ROWS = 16
_SPARE_PROGRAMS = 32  # for tiles that are not full; a program takes several tiles if there are more
_DEPTH, _COLUMNS = 128, 256
_LEAST_SHARE, _MOST_SPLITS = 512, 8  # `a` has so few lines that its inputs are split among programs


def upload_adapter(device: Device, layers: Sequence[Sequence[LowRank]]) -> Buffer:
    words = np.zeros(cdiv(4 * len(layers) + 5 * sum(map(len, layers)), 8) * 8, np.int32)
    pieces, used, word = [words.view(bfloat16)], len(words) // 8, 4 * len(layers)

    def place(matrix: Floats, lines: int) -> int:
        nonlocal used
        whole = np.pad(matrix, ((0, lines - len(matrix)), (0, -matrix.shape[1] % RANK_GROUP)))
        pieces.append(whole.astype(bfloat16).ravel())
        used += whole.size // RANK_GROUP
        return used - whole.size // RANK_GROUP

    for index, updates in enumerate(layers):
        words[4 * index : 4 * index + 4] = padded_rank(updates) // RANK_GROUP, used, len(updates), word
        for update in updates:
            place(update.a, padded_rank([update]))
        for number, update in enumerate(updates):
            ranks, outputs = (padded_rank(updates[:number]), padded_rank([update])), len(update.b)
            words[word : word + 5] = update.first, outputs, *ranks, place(update.b, outputs)
            word += 5
    return device.upload(np.concatenate(pieces))


class ExpertChoices(NamedTuple):
    """Where the rows of a result are experts' choices."""

    chosen: Pointer | None = None  # [rows, top_k]
    held: range = range(1)
    top_k: int = 1
    per_row: int = 1  # choices for each row of the input


def add_updates(
    queue: LaunchQueue, x: GpuTensor, sums: Pointer, width: int, lora: Lora, batch: Batch, choices: ExpertChoices
) -> None:
    """To float32 `sums`, which a matmul has made of `x`."""
    (slots, layer, rank), height = lora, _TILE_ROWS if choices.chosen is None else 1
    rows, splits = x.count.rows * choices.per_row, min(_MOST_SPLITS, cdiv(x.width, _LEAST_SHARE))

    def fill(batch: Batch) -> NDArray[Any]:
        tiles = [(row | count << 32, each.address) for row, count, each in adapter_tiles(batch, slots, height)]
        return np.concatenate([[len(tiles)], np.array(tiles, np.uint64).ravel().view(np.int32)])

    plan = queue.numbers(batch, f"lora by {height}", 1 + 4 * (rows // choices.top_k), fill)
    common: dict[str, Any] = {"plan": plan, "layer": layer, "chosen": choices.chosen, "TOP_K": choices.top_k}
    common |= {"first_expert": choices.held.start, "experts": len(choices.held)}
    common |= {"hidden": queue.allocate(rows, splits * rank, "fp32"), "RANK": rank, "SPLITS": splits}
    programs, share = min(rows, rows // height + _SPARE_PROGRAMS), cdiv(x.width, splits * _DEPTH) * _DEPTH
    inputs = {"x": x.exactly("bf16"), "PER_ROW": choices.per_row, "INPUTS": x.width, "SHARE": share, "DEPTH": _DEPTH}
    queue.launch(Launch(shrink, (programs, rank // RANK_GROUP, splits), common | inputs))
    outputs = {"y": sums, "OUTPUTS": width, "COLUMNS": _COLUMNS}
    queue.launch(Launch(expand, (programs, cdiv(width, _COLUMNS)), common | outputs))


@dataclass(frozen=True, eq=False)
class LazyLora:
    """A recipe for `GpuTensor`. Nothing is fused into it, and it rounds only where the matmul alone would."""

    matmul: LazyMatmul
    lora: Lora
    batch: Batch

    def __call__(self, y: Pointer) -> None:
        queue, x, width = self.matmul.queue, self.matmul.x, self.matmul.matrix.outputs
        self.matmul(sums := y if y.kind == "fp32" else queue.allocate(x.count.rows, width, "fp32"))
        add_updates(queue, x, sums, width, self.lora, self.batch, ExpertChoices())
        if sums is not y:
            queue.each_row(select, x.count.rows, width, x=sums, sources=None, y=y)
