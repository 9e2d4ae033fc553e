"""The oracle, which is each operation's definition in float64 NumPy, and a small model to run through any `Ops`."""

import math

import numpy as np
from ml_dtypes import bfloat16

from cleave.ops.base import Attention, Batch, KVLayout, Rotary, Routing

erf = np.vectorize(math.erf)
ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x * (1 + np.tanh(1.702 * x / 2)) / 2,
}
ELEMENTWISE = {
    "add": lambda x, y, scalar: x + scalar * y,
    **{name: lambda x, y, _, activation=activation: activation(x) * y for name, activation in ACTIVATIONS.items()},
}


def normal(seed, *shape, dtype=np.float32, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def ints(values):
    return np.array(values, np.int32)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x, weight, eps):
    x = x.astype(float)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight


def rotate(x, angles, scale=1.0, interleaved=False):
    """Each pair of x [rows, heads, size] as a complex number."""
    half = x.shape[-1] // 2
    real, imaginary = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    rotated = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles.astype(float))[:, None] * scale
    y = np.empty(x.shape)
    y[..., real], y[..., imaginary] = rotated.real, rotated.imag
    return y


def split_heads(qkv, heads, kv_heads):
    return np.split(qkv.astype(float).reshape(len(qkv), heads + 2 * kv_heads, -1), [heads, heads + kv_heads], axis=1)


def attend(queries, keys, values, scale, causal, bias=None):
    keys, values = (np.repeat(x, queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries, keys) * scale
    if bias is not None:
        scores += bias[:, bias.shape[1] // 2 + np.arange(len(keys)) - np.arange(len(queries))[:, None]]
    if causal:
        scores[:, ~np.tri(len(queries), dtype=bool)] = -np.inf
    return np.einsum("hqk,khd->qhd", softmax(scores), values).reshape(len(queries), -1)


def experts(x, logits, bias, top_k, normalize, gate_up, down):
    y = np.zeros(x.shape)
    for row, probabilities in enumerate(softmax(logits.astype(float))):
        chosen = np.argsort(-(probabilities + bias))[:top_k]
        for expert in chosen:
            gate, up = np.split(gate_up[expert].astype(float) @ x[row], 2)
            weight = probabilities[expert] / (probabilities[chosen].sum() if normalize else 1)
            y[row] += weight * down[expert].astype(float) @ (ACTIVATIONS["silu"](gate) * up)
    return y


def rounded(x):
    """As a matmul reads it on a GPU."""
    return x.astype(bfloat16).astype(np.float32)


def assert_near(actual, expected, error):
    """Row by row, in the Euclidean norm and relative to the expected row."""
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=-1) / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    assert (errors <= error).all(), f"row {np.argmax(~(errors <= error))} of {len(errors)}: {errors.max()}"


def run(ops, name, *arguments, **options):
    """Arrays of floats become tensors, and the result an array."""
    given = [ops.tensors.from_numpy(x) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x for x in arguments]
    return ops.tensors.to_numpy(getattr(ops, name)(*given, **options))


def batch_of(*pieces, outputs=None, **more):
    """Each piece is (all of a sequence's tokens, its blocks, the first position of this step, the end)."""
    tables = np.full((len(pieces), max(len(piece[1]) for piece in pieces)), -1, np.int32)
    for table, (_, blocks, _, _) in zip(tables, pieces, strict=True):
        table[: len(blocks)] = blocks
    token_ids = np.concatenate([ints(tokens)[start:end] for tokens, _, start, end in pieces])
    positions = np.concatenate([np.arange(start, end, dtype=np.int32) for *_, start, end in pieces])
    starts = ints(np.cumsum([0] + [end - start for *_, start, end in pieces]))
    return Batch(
        token_ids, positions, starts, tables, ints(range(len(positions)) if outputs is None else outputs), **more
    )


def dirty_pool(layout, blocks):
    """All NaN, as the worst that an earlier owner can leave in a block."""
    return np.full((blocks, layout.block_bytes), 0xFF, np.uint8)


def dirty_cache(ops, layout, blocks):
    memory = dirty_pool(layout, blocks)
    return ops.tensors.kv_cache(ops.device.upload(memory) if ops.device else memory, layout)


def blocks_of(ops, cache):
    """[blocks, block bytes]"""
    memory = ops.device.download(cache.memory, np.uint8) if ops.device else np.from_dlpack(cache.blocks).view(np.uint8)
    return memory.reshape(-1, cache.layout.block_bytes)


class Model:
    """Two layers that use every operation of a decoder, in awkward sizes."""

    VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, INNER, EXPERTS = 101, 72, 6, 2, 24, 2100, 5

    def __init__(self, ops, *, block_size=16, blocks=128, captured=True):
        def matrix(name, *shape):
            values = normal(sum(name.encode()), *shape, dtype=bfloat16, scale=shape[-1] ** -0.5)
            if len(shape) == 3:
                return ops.load_experts(f"model.{name}", shape[0], values.__getitem__)
            return ops.load_matrix(f"model.{name}", lambda: values)

        width, size = self.WIDTH, self.HEAD_SIZE
        self.ops = ops
        self.table = matrix("embed", self.VOCABULARY, width)
        self.qkv = matrix("qkv", (self.HEADS + 2 * self.KV_HEADS) * size, width)
        self.out = matrix("out", width, self.HEADS * size)
        self.up, self.down = matrix("up", 2 * self.INNER, width), matrix("down", width, self.INNER)
        self.router = matrix("router", self.EXPERTS, width)
        self.experts = matrix("experts.up", self.EXPERTS, 80, width), matrix("experts.down", self.EXPERTS, width, 40)
        self.norm = ops.tensors.from_numpy(1 + normal(1, width, scale=0.1))
        rotary = Rotary((1e4 ** -np.linspace(0, 1, size // 2)).astype(np.float32))
        self.attention = Attention(self.HEADS, self.KV_HEADS, size, 0.4, rotary)
        layout = KVLayout.uniform(2, self.KV_HEADS, size, block_size)
        self.cache = dirty_cache(ops, layout, blocks)
        self.forward = ops.capture(self._forward) if captured else self._forward

    def _forward(self, batch):
        ops = self.ops
        x = ops.embed(self.table, batch, 8.0)
        for layer in range(2):
            qkv = ops.linear(ops.rms_norm(x, self.norm, 1e-5), self.qkv)
            x = ops.add(x, ops.linear(ops.paged_attention(qkv, self.attention, self.cache, layer, batch), self.out))
            if layer == 0:
                hidden = ops.gate(ops.linear(ops.rms_norm(x, self.norm, 1e-5), self.up), "silu")
                x = ops.add(x, ops.linear(hidden, self.down), 0.5)
        x = ops.rms_norm(ops.outputs(x, batch), self.norm, 1e-5)
        return ops.add(x, ops.experts(x, ops.linear(x, self.router), Routing(2, True), *self.experts))

    def logits(self, batch):
        return self.ops.tensors.to_numpy(self.ops.linear(self.forward(batch), self.table)).copy()
