"""The parts that vision encoders are made of."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from cleave.checkpoint.vision import VisionConfig
from cleave.models.weights import Linear, Weights
from cleave.ops.base import Activation, Attention, Floats, Ints, Ops, Tensor

Layer = Callable[[Tensor], Tensor]

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


@dataclass(frozen=True)
class Block:
    """A pre-norm transformer layer, in which each patch sees all of its segment."""

    config: VisionConfig
    attention_norm: Layer
    qkv: Linear
    out: Linear
    mlp_norm: Layer
    mlp: Layer

    def __call__(self, x: Tensor, starts: Ints, angles: Floats | None = None) -> Tensor:
        ops, heads, size = self.qkv.ops, self.config.heads, self.config.head_size
        attended = ops.full_attention(
            self.qkv(self.attention_norm(x)), Attention(heads, heads, size, size**-0.5), starts, angles
        )
        x = ops.add(x, self.out(attended))
        return ops.add(x, self.mlp(self.mlp_norm(x)))


class PlainMlp:
    """Two biased linear layers. `sizes` are the widths before, between and after them."""

    def __init__(
        self, weights: Weights, names: tuple[str, str], sizes: tuple[int, int, int], activation: Activation
    ) -> None:
        self._ops, self._activation = weights.ops, activation
        self._first = weights.linear(names[0], sizes[1], sizes[0], bias=True)
        self._second = weights.linear(names[1], sizes[2], sizes[1], bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self._second(self._ops.activate(self._first(x), self._activation))


def activation(config: VisionConfig, default: Activation) -> Activation:
    return _ACTIVATIONS[config.hidden_act] if config.hidden_act else default


def convolution(weights: Weights, name: str, outputs: int, *kernel: int) -> Linear:
    """A convolution whose stride is its kernel is a linear layer over patches."""
    stored = weights.find(f"{name}.weight", outputs, *kernel)
    matrix = weights.ops.load_matrix(weights.prefix + name, lambda: stored.read().reshape(outputs, math.prod(kernel)))
    return Linear(weights.ops, matrix)


def one_segment(rows: int) -> Ints:
    return np.array([0, rows], np.int32)


def merged(ops: Ops, x: Tensor, rows: int) -> Tensor:
    """Lays each `rows` neighbouring rows end to end."""
    values = kept(ops, x)
    return ops.tensors.from_numpy(values.reshape(len(values) // rows, -1))


def kept(ops: Ops, x: Tensor) -> Floats:
    """Values that outlast the next step."""
    return ops.tensors.to_numpy(x).copy()
