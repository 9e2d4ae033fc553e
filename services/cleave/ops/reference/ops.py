"""`Ops` in plain Paddle operations: float32, with a float16 KV cache. Not batch-invariant."""

import platform
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.nn import functional

from cleave.ops.base import (
    Attention,
    Batch,
    Elementwise,
    Floats,
    Forward,
    Ints,
    Lora,
    LowRank,
    Ops,
    Read,
    Rotary,
    Routing,
    Tensor,
)
from cleave.ops.checks import adapter_tiles
from cleave.ops.device import Buffer
from cleave.ops.group import Group
from cleave.ops.paddle_tensors import PaddleTensors, writable

FLOAT16_MAX = 65504.0
QUERY_ROWS = 256  # queries attend this many at a time, which bounds the matrix of scores

FUNCTIONS: dict[Elementwise, Callable[[Any, Any, float], Any]] = {
    "add": lambda x, y, scalar: x + scalar * y,
    "silu": lambda x, y, _: functional.silu(x) * y,
    "gelu": lambda x, y, _: functional.gelu(x) * y,
    "gelu_tanh": lambda x, y, _: functional.gelu(x, approximate=True) * y,
    "quick_gelu": lambda x, y, _: x * functional.sigmoid(1.702 * x) * y,
}


class ReferenceOps(Ops):
    def __init__(self, group: Group | None = None) -> None:
        self.variant = f"reference-{paddle.__version__}-{platform.machine()}-{paddle.get_device().partition(':')[0]}"
        self.group = group
        self.tensors = PaddleTensors()

    def load_matrix(self, name: str, read: Read, *, exact: bool = False) -> Any:
        return self.tensors.from_numpy(read())

    def load_experts(self, name: str, count: int, read: Callable[[int], NDArray[Any]]) -> Any:
        return [self.tensors.from_numpy(read(index)) for index in range(count)]

    def load_adapter(self, layers: Sequence[Sequence[LowRank]]) -> Any:
        return layers

    def capture(self, forward: Forward) -> Forward:
        return forward

    def embed(self, table: Any, batch: Batch, scale: float = 1.0) -> Any:
        x = _take(table, batch.token_ids) * scale
        if batch.media is not None and batch.media_rows is not None and len(batch.media_rows):
            x = paddle.scatter(x, paddle.to_tensor(batch.media_rows), self.tensors.from_numpy(batch.media))
        return x

    def outputs(self, x: Any, batch: Batch) -> Any:
        return _take(x, batch.output_rows)

    def linear(self, x: Any, weight: Any, bias: Tensor | None = None) -> Any:
        if not x.shape[0]:
            return paddle.zeros([0, weight.shape[0]])
        y = paddle.matmul(x, weight, transpose_y=True)
        return y if bias is None else y + bias

    def lora_linear(self, x: Any, weight: Any, bias: Tensor | None, lora: Lora, batch: Batch) -> Any:
        y = self.linear(x, weight, bias)
        for row, rows, adapter in adapter_tiles(batch, lora.slots, x.shape[0]):
            for first, a, b in adapter[lora.layer]:
                hidden = self.linear(x[row : row + rows], self.tensors.from_numpy(a))
                y[row : row + rows, first : first + len(b)] += self.linear(hidden, self.tensors.from_numpy(b))
        return y

    def gather(self, x: Any, width: int) -> Any:
        rows, shard = x.shape
        if self.group is None:
            return x
        if not rows:
            return paddle.zeros([0, width])
        stacked = paddle.empty([self.group.size * rows * shard])
        self.group.all_gather(_buffer(stacked), _buffer(x.contiguous().flatten()))
        return paddle.concat(stacked.reshape([-1, rows, shard]).unbind(), axis=1)[:, :width]

    def elementwise(
        self, function: Elementwise, x: Any, y: Any = None, scalar: float = 1.0, *, halves: bool = False
    ) -> Any:
        x, y = paddle.split(x, 2, axis=1) if halves else (x, 1.0 if y is None else y)
        return FUNCTIONS[function](x, y, scalar)

    def norm(self, x: Any, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
        if not x.shape[0]:
            return x
        if bias is None:
            return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight
        return functional.layer_norm(x, x.shape[-1], weight, bias, eps)

    def paged_attention(self, qkv: Any, attention: Attention, cache: Any, layer: int, batch: Batch) -> Any:
        queries, keys, values = self._heads(qkv, attention)
        if rotary := attention.rotary:
            angles = _angles(rotary, batch)
            queries, keys = (_rotate(x, angles, rotary.scale, rotary.interleaved) for x in (queries, keys))

        # The pool is host memory that other processes map, so it is written and gathered through a view.
        size = cache.layout.block_size
        pool = writable(cache.blocks)[:, layer].reshape(-1, attention.kv_heads, 2, size, attention.head_size)
        pool = pool.transpose(0, 2, 3, 1, 4)  # [blocks, keys and values, tokens, kv heads, head size]
        sequence_of_row = np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))
        blocks = batch.block_tables[sequence_of_row, batch.positions // size]
        for side, x in enumerate((keys, values)):
            pool[blocks, side, batch.positions % size] = x.clip(-FLOAT16_MAX, FLOAT16_MAX).numpy()

        parts = []
        for table, (start, end) in zip(batch.block_tables, pairwise(batch.starts.tolist()), strict=True):
            length = int(batch.positions[end - 1]) + 1
            used = table[: -(-length // size)]
            past_keys, past_values = (
                paddle.to_tensor(pool[used, side].reshape(-1, *pool.shape[3:])[:length]).astype("float32")
                for side in range(2)
            )
            parts.append(_attend(queries[start:end], past_keys, past_values, attention, causal=True))
        return paddle.concat(parts)

    def full_attention(self, qkv: Any, attention: Attention, starts: Ints, angles: Floats | None = None) -> Any:
        queries, keys, values = self._heads(qkv, attention)
        if angles is not None:
            queries, keys = (_rotate(x, angles, 1.0, interleaved=False) for x in (queries, keys))
        return paddle.concat(
            [
                _attend(queries[start:end], keys[start:end], values[start:end], attention, causal=False)
                for start, end in pairwise(starts.tolist())
                if end > start
            ]
        )

    def experts(
        self,
        x: Any,
        router_logits: Any,
        routing: Routing,
        gate_up: Any,
        down: Any,
        batch: Batch | None = None,
        lora: Lora | None = None,
    ) -> Any:
        def matmul(x: Any, weight: Any, layer: int, rows: NDArray[Any]) -> Any:
            """`x` stands for these rows of the batch."""
            if lora is None or batch is None or batch.adapters is None:
                return self.linear(x, weight)
            runs = np.column_stack([np.searchsorted(rows, batch.adapters[:, :2]), batch.adapters[:, 2]])
            return self.lora_linear(
                x, weight, None, lora._replace(layer=lora.layer + layer), Batch.of_rows(len(rows), runs)
            )

        if not x.shape[0]:
            return x
        probabilities = functional.softmax(router_logits, axis=-1)
        ranking = probabilities if routing.selection_bias is None else probabilities + routing.selection_bias
        chosen = paddle.topk(ranking, routing.top_k, axis=-1)[1]
        weights = paddle.take_along_axis(probabilities, chosen, axis=-1)
        if routing.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        chosen, weights = chosen.numpy(), weights.numpy()
        if routing.serves is not None:
            assert batch is not None
            chosen[self.tensors.to_numpy(routing.serves)[batch.token_ids] == 0] = -1
        held, width = routing.held or range(len(down)), down[0].shape[0]
        parts = paddle.zeros([chosen.size, width])  # a row for each choice
        for expert in np.intersect1d(chosen, held):
            slots, own = np.flatnonzero(chosen == expert), expert - held.start
            rows = slots // routing.top_k
            hidden = self.gate(matmul(_take(x, rows), gate_up[own], own, rows), "silu")
            if routing.held is None:
                hidden = self.gather(hidden, down[own].shape[1])
            paddle.scatter_(parts, paddle.to_tensor(slots), matmul(hidden, down[own], len(down) + own, rows))
        if self.group and routing.held:
            self.group.merge(_buffer(parts := parts.flatten()))
        y = (parts.reshape([*chosen.shape, width]) * paddle.to_tensor(weights[..., None])).sum(axis=1)
        return y if routing.held else self.gather(y, x.shape[1])

    def _heads(self, qkv: Any, attention: Attention) -> tuple[Any, Any, Any]:
        """Normed queries and keys, and values, each [rows, heads, head size]."""
        heads = qkv.reshape([qkv.shape[0], -1, attention.head_size])
        queries, keys, values = paddle.split(heads, [attention.heads, attention.kv_heads, attention.kv_heads], axis=1)
        if attention.query_norm is not None:
            queries = self.rms_norm(queries, attention.query_norm, attention.norm_eps)
        if attention.key_norm is not None:
            keys = self.rms_norm(keys, attention.key_norm, attention.norm_eps)
        return queries, keys, values


def _buffer(x: Any) -> Buffer:
    return Buffer(x.data_ptr(), 4 * x.shape[0], x)


def _take(x: Any, rows: NDArray[Any]) -> Any:
    return paddle.gather(x, paddle.to_tensor(rows)) if len(rows) else paddle.zeros([0, x.shape[1]])


def _angles(rotary: Rotary, batch: Batch) -> Floats:
    if rotary.axes is None or batch.rotary_positions is None:
        positions = (batch.positions if batch.rotary_positions is None else batch.rotary_positions[0])[:, None]
    else:
        positions = batch.rotary_positions[rotary.axes].T
    return positions.astype(np.float32) * rotary.frequencies.astype(np.float32)


def _rotate(x: Any, angles: Floats, scale: float, interleaved: bool) -> Any:
    theta = paddle.to_tensor(angles, dtype="float32").unsqueeze(1)
    cos, sin = theta.cos() * scale, theta.sin() * scale
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else paddle.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return paddle.stack(rotated, axis=-1).reshape(x.shape) if interleaved else paddle.concat(rotated, axis=-1)


def _attend(queries: Any, keys: Any, values: Any, attention: Attention, *, causal: bool) -> Any:
    """With `causal`, the queries are the last of the keys' positions."""
    kv_heads, size, length = attention.kv_heads, attention.head_size, keys.shape[0]
    keys, values = keys.transpose([1, 0, 2]), values.transpose([1, 0, 2])
    parts = []
    for start in range(0, queries.shape[0], QUERY_ROWS):
        part = queries[start : start + QUERY_ROWS] * attention.scale
        rows = part.shape[0]
        # [kv heads, group * rows, keys]
        scores = paddle.matmul(part.transpose([1, 0, 2]).reshape([kv_heads, -1, size]), keys, transpose_y=True)
        if causal and queries.shape[0] > 1:
            future = paddle.triu(paddle.full([rows, length], -np.inf), length - queries.shape[0] + start + 1)
            scores = (scores.reshape([-1, rows, length]) + future).reshape(scores.shape)
        if attention.bias is not None and not causal:
            places = attention.reach + np.arange(length) - np.arange(start, start + rows)[:, None]
            table = paddle.reshape(attention.bias, [attention.heads, -1])
            scores = scores + paddle.gather(table, paddle.to_tensor(places.ravel()), axis=1).reshape(scores.shape)
        attended = paddle.matmul(functional.softmax(scores, axis=-1), values)
        parts.append(attended.reshape([-1, rows, size]).transpose([1, 0, 2]).reshape([rows, -1]))
    return paddle.concat(parts)
