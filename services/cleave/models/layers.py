"""The layers that families are made of. Each takes its weights when it is built."""

from collections.abc import Callable
from dataclasses import replace

from cleave.checkpoint.config import ModelConfig
from cleave.models.weights import Weights
from cleave.ops.base import Activation, Attention, Batch, Rotary, Tensor

Layer = Callable[[Tensor], Tensor]
DecoderLayer = Callable[[Tensor, Tensor, Batch], Tensor]  # of hidden states, the KV cache and the batch
Mlp = Callable[[Tensor, Batch], Tensor]  # dense or MoE


def rms_norm(weights: Weights, size: int, eps: float) -> Layer:
    ops, weight = weights.ops, weights.vector("weight", size)
    return lambda x: ops.rms_norm(x, weight, eps)


def layer_norm(weights: Weights, size: int, eps: float) -> Layer:
    names = ("gamma", "beta") if "gamma" in weights else ("weight", "bias")  # the first BERTs' names
    ops, (weight, bias) = weights.ops, [weights.vector(name, size) for name in names]
    return lambda x: ops.norm(x, weight, bias, eps)


class SelfAttention:
    """A layer's `self_attn`: causal attention over the paged cache. A rank attends with its own heads."""

    def __init__(
        self,
        config: ModelConfig,
        layer: Weights,
        index: int,
        rotary: Rotary | None,
        *,
        bias: bool = False,
        out_bias: bool | None = None,  # default: `bias`
        qk_norm: bool = False,
        scale: float | None = None,  # default: 1 / sqrt(head size)
    ) -> None:
        weights, sharding, size, hidden = layer.under("self_attn"), layer.sharding, config.head_size, config.hidden_size
        queries, keys = sharding.head_shard(config.heads, size), sharding.head_shard(config.kv_heads, size)
        self._weights, self._width, self._index = weights, queries.outputs, index
        heads, kv_heads = len(queries.rows) // size, len(keys.rows) // size
        self._attention = Attention(heads, kv_heads, size, scale or size**-0.5, rotary, norm_eps=config.norm_eps)
        if qk_norm:
            query_norm, key_norm = weights.vector("q_norm.weight", size), weights.vector("k_norm.weight", size)
            self._attention = replace(self._attention, query_norm=query_norm, key_norm=key_norm)
        parts = {"q_proj": queries.outputs, "k_proj": keys.outputs, "v_proj": keys.outputs}
        if "qkv_proj.weight" in weights:
            parts = {"qkv_proj": sum(parts.values())}
        self._qkv = weights.merged_column_parallel(parts, [queries, keys, keys], hidden, bias=bias)
        self._out = weights.column_parallel("o_proj", hidden, self._width, bias=bias if out_bias is None else out_bias)

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        own = self._weights.ops.paged_attention(self._qkv(x), self._attention, cache, self._index, batch)
        return self._out(self._weights.gather(own, self._width))


class GatedMlp:
    def __init__(
        self, weights: Weights, hidden: int, width: int, activation: Activation = "silu", *, bias: bool = False
    ) -> None:
        self._weights, self._width, self._activation = weights, width, activation
        shards = [weights.sharding.shard(width)] * 2
        self._gate_up = weights.merged_column_parallel(gate_and_up(weights, width), shards, hidden, bias=bias)
        self._down = weights.column_parallel("down_proj", hidden, width, bias=bias)

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        own = self._weights.ops.gate(self._gate_up(x), self._activation)
        return self._down(self._weights.gather(own, self._width))


def dense_mlp(config: ModelConfig, layer: Weights, *, bias: bool = False) -> GatedMlp:
    return GatedMlp(layer.under("mlp"), config.hidden_size, config.intermediate_size, config.activation, bias=bias)


def gate_and_up(weights: Weights, width: int) -> dict[str, int]:
    if "up_gate_proj.weight" in weights:  # despite Paddle's name, the gate comes first
        return {"up_gate_proj": 2 * width}
    return {"gate_proj": width, "up_proj": width}


def pre_norm(
    config: ModelConfig, layer: Weights, attention: DecoderLayer, mlp: Mlp, scale: float = 1.0
) -> DecoderLayer:
    """Attention and then an MLP, each behind an RMS norm, and added to the residual stream times `scale`."""
    attention_norm = rms_norm(layer.under("input_layernorm"), config.hidden_size, config.norm_eps)
    mlp_norm = rms_norm(layer.under("post_attention_layernorm"), config.hidden_size, config.norm_eps)

    def run(x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        x = layer.ops.add(x, attention(attention_norm(x), cache, batch), scale)
        return layer.ops.add(x, mlp(mlp_norm(x), batch), scale)

    return run
