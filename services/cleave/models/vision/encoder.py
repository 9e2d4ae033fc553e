"""The parts that vision encoders are made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cleave.checkpoint.vision import VisionConfig
from cleave.models.layers import Layer
from cleave.models.weights import Linear, Weights
from cleave.ops.base import Activation, Attention, Floats, Ints, Ops, Tensor


@dataclass(frozen=True)
class VisionLayer:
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


def qwen_layer(config: VisionConfig, weights: Weights, norm: Callable[..., Layer], mlp: Layer) -> VisionLayer:
    """As Qwen2-VL names its tensors."""
    width = config.width
    norms = [norm(weights.under(name), width, config.norm_eps) for name in ("norm1", "norm2")]
    qkv = weights.linear("attn.qkv", 3 * width, width, bias=True)
    return VisionLayer(config, norms[0], qkv, weights.linear("attn.proj", width, width, bias=True), norms[1], mlp)


class PlainMlp:
    """Two biased linear layers. `sizes` are the widths before, between and after them."""

    def __init__(
        self, weights: Weights, names: tuple[str, str], sizes: tuple[int, int, int], activation: Activation
    ) -> None:
        self._ops, self._activation = weights.ops, activation
        self._first = weights.linear(names[0], sizes[1], sizes[0], bias=True)
        self._second = weights.linear(names[1], sizes[2], sizes[1], bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self._second(self._ops.elementwise(self._activation, self._first(x)))


def activation(config: VisionConfig, default: Activation) -> Activation:
    return "gelu_tanh" if config.hidden_act == "gelu_pytorch_tanh" else config.hidden_act or default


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
