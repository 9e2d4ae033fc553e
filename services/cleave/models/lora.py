"""A model's linear layers as LoRA adapters see them: where each module lies, and which adapters are in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleave.adapters.config import MERGE
from cleave.adapters.files import AdapterFiles
from cleave.checkpoint.shards import Stored
from cleave.errors import StartupError
from cleave.models.parallel import OutputShard, Sharding
from cleave.ops.base import Batch, Lora, LowRank, Ops, Tensor, Weight, padded_rank
from cleave.v1.cluster_pb2 import Adapter

# Parts of a name that differ between a checkpoint and the class that transformers loads it into.
_WRAPPERS = {"model", "language_model", "text_model", "ernie", "bert", "roberta", "mpnet", "layer"}
_LEAST_RANK = 64  # of a captured forward pass, so that most adapters need no new one


class _TargetModule(NamedTuple):
    layer: int | None  # None for an expert that another rank holds
    shape: tuple[int, int]
    held: list[tuple[int, range]]  # this rank's outputs of it, each run with its first output in the layer


class LoadedAdapter(NamedTuple):
    adapter: Adapter
    weight: Weight
    ranks: dict[int, int]  # by layer, for those that it updates


class LoraLayers:
    """`fit` and `load` may be called on any thread."""

    def __init__(self, ops: Ops, stored: Mapping[str, Stored]) -> None:
        # The layers that any adapter so far has updated, and room for their ranks. A captured pass depends on them.
        self.reach: tuple[frozenset[int], int] = frozenset(), _LEAST_RANK
        self._ops, self._stored = ops, stored
        self._layers = 0
        self._modules: dict[str, _TargetModule] = {}
        self._slots: dict[int, Weight] = {}
        self._batch_of: Callable[[Tensor], Batch] | None = None

    def add(self, parts: Mapping[str, int], shards: Sequence[OutputShard], inputs: int) -> int:
        """Numbers a layer that is made of these shards: one of each module, or else all of one."""
        self._name(self._layers, parts, shards, inputs)
        self._layers += 1
        return self._layers - 1

    def add_experts(self, names: Sequence[str], held: range, sharding: Sharding, hidden: int, width: int) -> range:
        """Numbers the layers of the `held` experts, as `Ops.experts` counts them. `sharding` is that of each."""
        layers = range(self._layers, self._layers + 2 * len(held))
        for index, name in enumerate(names):
            gate_up, down = layers[index - held.start :: len(held)] if index in held else (None, None)
            for parts in ({f"{name}.gate_proj": width, f"{name}.up_proj": width}, {f"{name}.gate_up_proj": 2 * width}):
                self._name(gate_up, parts, [sharding.shard(width)] * 2, hidden)
            self._name(down, {f"{name}.down_proj": hidden}, [sharding.shard(hidden)], width)
        self._layers = layers.stop
        return layers

    def fit(self, files: AdapterFiles) -> None:
        """Raises unless the model takes every tensor of the adapter."""
        seen: set[str] = set()
        for name, (a, b, _) in files.factors.items():
            if (module := self._modules.get(plain := _plain(name))) is None:
                if not b.any():  # all-linear also finds layers that no loss reaches, which stay zero
                    continue
                raise StartupError(f"It updates {name}, which is not a linear layer of this model.")
            if (shape := (len(b), *b.shape[2:], *a.shape[1:])) != module.shape:
                raise StartupError(
                    f"It updates {name} as a matrix {list(shape)}, but this model's is {list(module.shape)}. "
                    f"It was made for {files.config.base_model_name_or_path or 'another model'}."
                )
            if plain in seen:
                raise StartupError(f"It updates {name} twice, under two names.")
            seen.add(plain)
        for name, copy in files.copies.items():
            if not self._has(name, copy):
                raise StartupError(f"It holds a whole tensor {name} that is not this model's own. {MERGE}")

    def load(self, adapter: Adapter, files: AdapterFiles) -> LoadedAdapter:
        """This rank's share of an adapter that fits the first rank."""
        layers: list[list[LowRank]] = [[] for _ in range(self._layers)]
        for name, (a, b, scale) in files.factors.items():
            if (module := self._modules.get(_plain(name))) and module.layer is not None:
                a, b = a.astype(np.float32, copy=False), b.astype(np.float32, copy=False) * np.float32(scale)
                layers[module.layer] += [LowRank(first, a, b[rows.start : rows.stop]) for first, rows in module.held]
        ranks = {layer: padded_rank(updates) for layer, updates in enumerate(layers) if updates}
        return LoadedAdapter(adapter, self._ops.load_adapter(layers), ranks)

    def place(self, slot: int, loaded: LoadedAdapter) -> None:
        layers, rank = self.reach
        self._slots[slot] = loaded.weight
        reach = layers.union(loaded.ranks), 1 << (max([rank, *loaded.ranks.values()]) - 1).bit_length()
        if reach != self.reach:  # each step compares it, which is quick only with itself
            self.reach = reach

    @contextmanager
    def applying(self, rows: Batch | int) -> Iterator[None]:
        """Within it, linear layers take the adapters of a batch's rows, or the one in a slot for all rows."""

        def whole(x: Tensor) -> Batch:
            count = self._ops.tensors.rows(x)
            return Batch.of_rows(count, np.array([[0, count, rows]], np.int32))

        if isinstance(rows, int):
            self._batch_of = whole
        elif rows.adapters is not None:
            self._batch_of = lambda _: rows
        try:
            yield
        finally:
            self._batch_of = None

    def linear(self, layer: int, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        if self._batch_of is None or layer not in self.reach[0]:
            return self._ops.linear(x, weight, bias)
        return self._ops.lora_linear(x, weight, bias, Lora(self._slots, layer, self.reach[1]), self._batch_of(x))

    def of_experts(self, layers: range) -> Lora | None:
        idle = self._batch_of is None or self.reach[0].isdisjoint(layers)
        return None if idle else Lora(self._slots, layers.start, self.reach[1])

    def _name(self, layer: int | None, parts: Mapping[str, int], shards: Sequence[OutputShard], inputs: int) -> None:
        first = offset = 0
        for name, shard in zip([*parts] * (len(shards) // len(parts)), shards, strict=True):
            module = self._modules.setdefault(_plain(name), _TargetModule(layer, (parts[name], inputs), []))
            if rows := range(offset + shard.rows.start, offset + min(shard.rows.stop, shard.outputs)):
                module.held.append((first, rows))
            first, offset = first + len(shard.rows), offset + shard.outputs * (len(parts) == 1)

    def _has(self, name: str, copy: NDArray[Any]) -> bool:
        stored = {_plain(name): tensor for name, tensor in self._stored.items()}
        tied = {"lm_head.weight": "embed_tokens.weight", "embed_tokens.weight": "lm_head.weight"}
        own = stored.get(name := _plain(name)) or stored.get(tied.get(name, ""))
        return own is not None and own.shape == copy.shape and np.array_equal(own.read().astype(copy.dtype), copy)


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
