"""Hands a checkpoint's tensors to `Ops` one at a time, after checking their names and shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.checkpoint.progress import Advance
from cleave.checkpoint.shards import Stored, find_tensor
from cleave.models.lora import LoraLayers
from cleave.models.parallel import OutputShard, Sharding, read_shards
from cleave.ops.base import Floats, Ops, Read, Tensor, Weight


@dataclass(frozen=True)
class Linear:
    ops: Ops
    weight: Weight
    bias: Tensor | None = None
    gathered: int | None = None  # where `weight` is a rank's shard, the outputs of all the ranks
    adapted: Callable[[Tensor, Weight, Tensor | None], Tensor] | None = None  # the matmul, if adapters may update it

    def __call__(self, x: Tensor) -> Tensor:
        y = (self.adapted or self.ops.linear)(x, self.weight, self.bias)
        return y if self.gathered is None else self.ops.gather(y, self.gathered)


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. Shapes are given as PyTorch has them: a matrix is [out, in]."""

    ops: Ops
    stored: Mapping[str, Stored]
    advance: Advance
    sharding: Sharding
    lora: LoraLayers
    prefix: str = ""
    transposed: bool = False  # linear layers are stored [in, out], as Paddle has them

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.stored

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    def under_any(self, *names: str) -> "Weights":
        """For parts whose name has changed between releases: the first that holds tensors, or else the first."""
        for part in map(self.under, names):
            if any(name.startswith(part.prefix) for name in self.stored):
                return part
        return self.under(names[0])

    def replicated(self) -> "Weights":
        """For a part of the model that one rank runs alone."""
        return replace(self, sharding=Sharding())

    def gather(self, x: Tensor, width: int) -> Tensor:
        return x if self.sharding.size == 1 else self.ops.gather(x, width)

    def find(self, name: str, *shape: int) -> Stored:
        """A tensor to be read, now or when `Ops` asks. It counts as loaded."""
        tensor = find_tensor(self.stored, self.prefix + name, *shape)
        self.advance(tensor.size)
        return tensor

    def array(self, name: str, *shape: int) -> Floats:
        return self.find(name, *shape).read().astype(np.float32)

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.tensors.from_numpy(self.array(name, size))

    def table(self, name: str, rows: int, width: int) -> Weight:
        """An embedding, which Paddle stores as PyTorch does."""
        return self.ops.load_matrix(self.prefix + name, self.find(f"{name}.weight", rows, width).read)

    def tied_head(self, name: str, table: Weight, rows: int, width: int) -> Linear:
        """An embedding that has been loaded whole, as a column-parallel linear."""
        name, shards = self.prefix + name, [self.sharding.shard(rows)]
        head = self._adaptable(table, None, {"lm_head": rows}, shards, width)
        if self.sharding.size == 1:
            return head
        read = partial(read_shards, [partial(_rows, self.stored[f"{name}.weight"])], shards)
        return replace(head, weight=self.ops.load_matrix(self.sharding.label(name), read), gathered=rows)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False, exact: bool = False) -> Linear:
        return self.fused({name: outputs}, inputs, bias=bias, exact=exact)

    def fused(self, parts: Mapping[str, int], inputs: int, *, bias: bool = False, exact: bool = False) -> Linear:
        """Several linear layers over one input as one, replicated; `parts` gives each one's name and outputs."""
        shards = [Sharding().shard(outputs) for outputs in parts.values()]
        return self.replicated().merged_column_parallel(parts, shards, inputs, bias=bias, exact=exact)

    def column_parallel(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """Each rank computes a shard of the outputs, and an all-gather gives every rank all."""
        layer = self.merged_column_parallel({name: outputs}, [self.sharding.shard(outputs)], inputs, bias=bias)
        return layer if self.sharding.size == 1 else replace(layer, gathered=outputs)

    def merged_column_parallel(
        self, parts: Mapping[str, int], shards: Sequence[OutputShard], inputs: int, *, bias: bool, exact: bool = False
    ) -> Linear:
        """As `fused`, but only these outputs of each layer, not gathered. One part may hold all the layers."""
        name = self.sharding.label(self.prefix + "+".join(parts))
        weight = self.ops.load_matrix(name, self.reader(parts, shards, inputs), exact=exact)
        biases = [partial(_rows, self.find(f"{name}.bias", outputs)) for name, outputs in parts.items() if bias]
        added = self.ops.tensors.from_numpy(read_shards(biases, shards).astype(np.float32)) if bias else None
        return self._adaptable(weight, added, parts, shards, inputs)

    def reader(self, parts: Mapping[str, int], shards: Sequence[OutputShard], inputs: int) -> Read:
        """Checks the matrices now, and reads their shards as one [outputs, inputs] when called."""
        tensors = [
            self.find(f"{name}.weight", *((inputs, outputs) if self.transposed else (outputs, inputs)))
            for name, outputs in parts.items()
        ]
        return partial(read_shards, [partial(_columns if self.transposed else _rows, each) for each in tensors], shards)

    def stack_readers(self, name: str, count: int, shards: Sequence[OutputShard], inputs: int) -> list[Read]:
        """A `reader` for each of the experts that are stored as one tensor."""
        stack = self.find(name, count, sum(shard.outputs for shard in shards), inputs)
        return [partial(read_shards, [partial(_rows, stack.at(index))], shards) for index in range(count)]

    def _adaptable(
        self, weight: Weight, bias: Tensor | None, parts: Mapping[str, int], shards: Sequence[OutputShard], inputs: int
    ) -> Linear:
        layer = self.lora.add({self.prefix + name: outputs for name, outputs in parts.items()}, shards, inputs)
        return Linear(self.ops, weight, bias, adapted=partial(self.lora.linear, layer))


def _rows(tensor: Stored, rows: range) -> NDArray[Any]:
    return tensor.rows(rows).read()


def _columns(tensor: Stored, columns: range) -> NDArray[Any]:
    return tensor.read().T[columns.start : columns.stop]
