"""`Ops` and `Tensors`: all that models, the engine and the KV cache know of the tensor runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cleave.ops.device import Device
from cleave.ops.group import Group
from cleave.ops.sampling import Ask, Drawn

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]
# Functions of two numbers and a scalar. "add" is x + scalar * y, and an activation is activation(x) * y.
Elementwise = Literal["add", Activation]
# Reads one weight from a checkpoint, as bfloat16, float16 or float32. Not called when a packed copy is cached.
Read = Callable[[], NDArray[Any]]


class Tensor(Protocol):
    """Opaque outside `Ops`. Activations are float32 [rows, width]."""


class Weight(Protocol):
    """Opaque outside `Ops`: a matrix or a stack of experts, in the form that the implementation computes with."""


class CacheSpec(NamedTuple):
    """What one layer keeps of each token. With full attention, a 16-bit key and value for each KV head."""

    kv_heads: int
    head_size: int


class KVLayout:
    """A block is [layers, kv heads, a head's keys and values]; the order inside one head is up to `Ops`."""

    def __init__(self, specs: Sequence[CacheSpec], block_size: int) -> None:
        ((self.kv_heads, self.head_size),) = set(specs)  # kernels and transports take all layers to be alike
        self.layers, self.block_size = len(specs), block_size
        self.head_bytes = 2 * self.head_size * block_size * 2  # in one layer of a block
        self.block_bytes = self.shard_bytes(self.kv_heads)

    @staticmethod
    def uniform(layers: int, kv_heads: int, head_size: int, block_size: int) -> "KVLayout":
        return KVLayout([CacheSpec(kv_heads, head_size)] * layers, block_size)

    def shard_bytes(self, heads: int) -> int:
        """Of a block that has only so many heads."""
        return self.layers * heads * self.head_bytes


@dataclass(frozen=True)
class Batch:
    """One step: some consecutive tokens from each of several sequences, laid end to end as rows."""

    token_ids: Ints  # [rows]
    positions: Ints  # [rows] each token's index in its sequence
    starts: Ints  # [sequences + 1] each sequence's first row
    block_tables: Ints  # [sequences, blocks] each sequence's blocks, through its last row
    output_rows: Ints  # the rows whose hidden states are wanted, ascending; may be empty
    rotary_positions: Ints | None = None  # [3, rows] for M-RoPE; None means `positions` on every axis
    media_rows: Ints | None = None  # rows that take `media` in place of their token's embedding
    media: Floats | None = None  # [media rows, hidden]
    adapters: Ints | None = None  # [runs, 3] the first row, end and slot of each run of rows with one LoRA adapter

    @staticmethod
    def of_rows(rows: int, adapters: Ints | None = None) -> "Batch":
        """For work outside the forward pass: one sequence without a KV cache, all of whose rows are outputs."""
        every = np.arange(rows, dtype=np.int32)
        return Batch(every, every, np.array([0, rows], np.int32), every[None, :1], every, adapters=adapters)


RANK_GROUP = 16  # kernels take an adapter's ranks so many at a time


class LowRank(NamedTuple):
    """An adapter's update of a linear layer: x a' b' is added to its outputs from `first` on."""

    first: int
    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank], with the adapter's scale in it


def padded_rank(updates: Sequence[LowRank]) -> int:
    """Of all one layer's updates, each in whole groups."""
    return sum(-(-len(update.a) // RANK_GROUP) * RANK_GROUP for update in updates)


class Lora(NamedTuple):
    """Where one linear layer finds its updates."""

    slots: Mapping[int, Weight]  # from `load_adapter`; read at each step, also by a captured forward pass
    layer: int
    rank: int  # at least the `padded_rank` of this layer in any of them


@dataclass(frozen=True, eq=False)
class Rotary:
    """RoPE. Pair i of a head rotates by position * frequencies[i], with cosine and sine times `scale`."""

    frequencies: Floats  # [head size / 2]
    scale: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not the head's two halves
    axes: Ints | None = None  # [head size / 2] which of the three rotary positions each pair reads


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    query_norm: Tensor | None = None  # RMS weights [head size], applied to each head before RoPE
    key_norm: Tensor | None = None
    norm_eps: float = 1e-6
    # For `full_attention`, a relative position bias [heads * (2 * reach + 1)]. A score gets its head's entry number
    # reach + key's position - query's position, so no segment may be longer than reach + 1.
    bias: Tensor | None = None
    reach: int = 0


def segments(starts: Ints, attention: Attention) -> tuple[Batch, KVLayout, int]:
    """An encoder's segments as sequences in a KV cache of one layer, its layout, and the number of its blocks."""
    layout, sizes = KVLayout.uniform(1, attention.kv_heads, attention.head_size, block_size=16), np.diff(starts)
    if attention.bias is not None and sizes.max(initial=0) > attention.reach + 1:
        raise ValueError(f"The position bias reaches only {attention.reach} tokens.")
    blocks = -(-sizes // layout.block_size)
    positions = np.arange(starts[-1], dtype=np.int32) - np.repeat(starts[:-1], sizes)
    tables = np.minimum((np.cumsum(blocks) - blocks)[:, None] + np.arange(blocks.max(initial=0)), blocks.sum() - 1)
    return Batch(positions, positions, starts, tables.astype(np.int32), positions[:0]), layout, int(blocks.sum())


@dataclass(frozen=True, eq=False)
class Routing:
    """A float32 softmax over the router's logits, of which the `top_k` largest choose the experts."""

    top_k: int
    normalize: bool  # divide the chosen probabilities by their sum
    selection_bias: Tensor | None = None  # [experts] added to the probabilities for choosing only
    serves: Tensor | None = None  # [vocabulary] a row whose token has 0 here chooses no expert, and gives zeros
    held: range | None = None  # under expert parallelism, the experts that this rank's stacks hold


class Tensors(ABC):
    """Allocate, view, copy and share."""

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        """A float32 tensor with the array's values."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> Floats:
        """The tensor's values. The array may be a view that the next step overwrites."""

    @abstractmethod
    def rows(self, tensor: Tensor) -> int:
        """Known without waiting for the values."""

    @abstractmethod
    def kv_cache(self, memory: NDArray[np.uint8], layout: KVLayout) -> Tensor:
        """The cache over `memory` [blocks, block bytes], which may be shared with other processes. Not a copy."""


class DeviceSampler(ABC):
    """Samples where the logits lie. A row's result depends on its logits and its rules alone."""

    rows: int  # the most that one call may ask about
    slots: int

    @abstractmethod
    def begin(self, logits: Tensor, asks: Sequence[Ask]) -> Callable[[], list[Drawn | Exception]]:
        """Queues the work. Call the result once: it waits, and gives each ask its token or its own error."""

    @abstractmethod
    def fence(self) -> Callable[[], None]:
        """A call that waits for all that the device has been given so far."""


Forward = Callable[[Batch], Tensor]


class Ops(ABC):
    """In a batch-invariant implementation, no row's result depends on the other rows."""

    variant: str  # part of a worker's fingerprint: what decides its bits, beside Cleave's own code
    tensors: Tensors
    group: Group | None = None  # the ranks that share the model, if there are several
    device: Device | None = None  # where the KV cache lies, if not in host memory

    def sampler(self, vocab_size: int) -> DeviceSampler | None:
        """None where the logits lie in host memory."""
        return None

    @abstractmethod
    def load_matrix(self, name: str, read: Read, *, exact: bool = False) -> Weight:
        """A matrix [out, in] for `linear` and `embed`. `name` is unique in the model; `exact` keeps it in float32."""

    @abstractmethod
    def load_experts(self, name: str, count: int, read: Callable[[int], NDArray[Any]]) -> Weight:
        """`count` matrices [out, in] for `experts`."""

    @abstractmethod
    def load_adapter(self, layers: Sequence[Sequence[LowRank]]) -> Weight:
        """The updates of each linear layer, which do not overlap. It may be called on any thread, beside a step."""

    def finish_loading(self) -> None:  # noqa: B027
        """The model has all its weights."""

    @abstractmethod
    def capture(self, forward: Forward) -> Forward:
        """`forward`, with as little Python per call as the implementation can manage.

        It must make the same `Ops` calls for every batch, and read the batch only through them.
        """

    @abstractmethod
    def embed(self, table: Weight, batch: Batch, scale: float = 1.0) -> Tensor:
        """The table's rows for the batch's tokens times `scale`, with its media rows put in their places."""

    @abstractmethod
    def outputs(self, x: Tensor, batch: Batch) -> Tensor:
        """The batch's output rows of `x`."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def lora_linear(self, x: Tensor, weight: Weight, bias: Tensor | None, lora: Lora, batch: Batch) -> Tensor:
        """`linear`, with each row's own adapter added. A row that has none gets the bits of `linear`."""

    @abstractmethod
    def gather(self, x: Tensor, width: int) -> Tensor:
        """The first `width` columns of all the ranks' `x` side by side. With the width of `x`, that is rank 0's."""

    @abstractmethod
    def elementwise(
        self, function: Elementwise, x: Tensor, y: Tensor | None = None, scalar: float = 1.0, *, halves: bool = False
    ) -> Tensor:
        """function(x, y, scalar), number by number. y is 1 if None. With `halves`, each row of `x` is x and then y."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return self.elementwise("add", x, y, scale)

    def gate(self, x: Tensor, function: Elementwise) -> Tensor:
        return self.elementwise(function, x, halves=True)

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """A layer norm if there is a bias, and else an RMS norm."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.norm(x, weight, None, eps)

    @abstractmethod
    def paged_attention(self, qkv: Tensor, attention: Attention, cache: Tensor, layer: int, batch: Batch) -> Tensor:
        """Norms, applies RoPE, writes the rows' keys and values to the cache, and attends causally to the cache.

        A row of `qkv` is all query heads, then all key heads, then all value heads.
        """

    @abstractmethod
    def full_attention(self, qkv: Tensor, attention: Attention, starts: Ints, angles: Floats | None = None) -> Tensor:
        """For encoders: each row attends to all rows of its own segment, and nothing is cached.

        `angles` [rows, head size / 2] rotates the two halves of each query and key head.
        """

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        routing: Routing,
        gate_up: Weight,
        down: Weight,
        batch: Batch | None = None,
        lora: Lora | None = None,
    ) -> Tensor:
        """Each row's weighted sum of down(gate(gate_up(x), "silu")) over its chosen experts.

        `routing.serves` and `lora` need `batch`, and an `x` with all its rows. Each matrix of `gate_up`, and then of
        `down`, is a layer of the adapters, from `lora.layer` on.

        In a group every rank gets the whole result, and in a batch-invariant implementation the bits of one rank.
        With `routing.held` the stacks are whole experts, whose outputs are merged before they are weighted and
        summed. Without it each matrix is this rank's shard of the outputs (of the gate's, then of the up's), and the
        results of `gate` and of the sum are gathered.
        """
