"""The pre-norm causal transformer that every generating family is. A `Design` says how a family differs from Llama."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.head import HEAD, TABLE, head_is_table
from cleave.errors import InvalidRequest
from cleave.models.base import Decoder
from cleave.models.layers import GatedMlp, Mlp, RMSNorm, SelfAttention
from cleave.models.rope import make_rotary
from cleave.models.weights import Linear, Weights
from cleave.ops.base import Attention, Batch, Forward, KVLayout, Rotary, Tensor, Weight


@dataclass(frozen=True)
class Design:
    # Where the text model's tensors may be. The empty prefix is a model saved without its head.
    prefixes: tuple[str, ...] = ("model", "")
    rotary: Rotary | None = None  # default: as the config says
    unrotated_layers: Container[int] = ()
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    # Given a layer's weights and its index, builds its experts; None gives the layer a dense MLP.
    experts: Callable[[Weights, int], Mlp | None] = lambda layer, index: None
    attention_scale: float | None = None  # default: 1 / sqrt(head size)
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_scale: float = 1.0


class _Layer:
    def __init__(self, config: ModelConfig, weights: Weights, design: Design, rotary: Rotary, index: int) -> None:
        hidden, eps, heads = config.hidden_size, config.norm_eps, weights.under("self_attn")
        attention = Attention(
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            scale=design.attention_scale or config.head_size**-0.5,
            rotary=None if index in design.unrotated_layers else rotary,
            query_norm=heads.vector("q_norm.weight", config.head_size) if design.qk_norm else None,
            key_norm=heads.vector("k_norm.weight", config.head_size) if design.qk_norm else None,
            norm_eps=eps,
        )
        self.attention_norm = RMSNorm(weights.under("input_layernorm"), hidden, eps)
        self.attention = SelfAttention(heads, hidden, attention, qkv_bias=design.qkv_bias, out_bias=design.out_bias)
        self.mlp_norm = RMSNorm(weights.under("post_attention_layernorm"), hidden, eps)
        self.mlp: Mlp = design.experts(weights, index) or GatedMlp(
            weights.under("mlp"), hidden, config.intermediate_size, config.activation, bias=design.mlp_bias
        )


class Transformer(Decoder):
    def __init__(self, config: ModelConfig, weights: Weights, block_size: int, design: Design) -> None:
        self.layout = KVLayout(config.layers, len(weights.split.heads(config.kv_heads)), config.head_size, block_size)
        self._ops, self._design = weights.ops, design
        text = weights.under_any(*design.prefixes)
        rotary = design.rotary or make_rotary(config)
        # Of two tied tensors, a checkpoint may keep either.
        only_head = config.tied is not False and TABLE not in text and HEAD in weights
        table = "lm_head" if only_head else f"{text.prefix}embed_tokens"
        self._embedding = weights.table(table, config.vocab_size, config.hidden_size)
        self._layers = [
            _Layer(config, text.under(f"layers.{index}"), design, rotary, index) for index in range(config.layers)
        ]
        self._norm = RMSNorm(text.under("norm"), config.hidden_size, config.norm_eps)
        self._head = _head(config, weights, table, self._embedding)
        self._captured: tuple[Tensor, Forward] | None = None

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        if self._captured is None or self._captured[0] is not cache:
            self._captured = cache, self._ops.capture(lambda batch: self.run(batch, cache))
        return self._captured[1](batch)

    def run(self, batch: Batch, cache: Tensor) -> Tensor:
        """`forward` call by call, for a batch that takes another path through the layers than most."""
        ops, scale = self._ops, self._design.residual_scale
        x = ops.embed(self._embedding, batch, self._design.embedding_scale)
        for index, layer in enumerate(self._layers):
            x = ops.add(x, layer.attention(layer.attention_norm(x), cache, index, batch), scale)
            x = ops.add(x, layer.mlp(layer.mlp_norm(x), batch), scale)
        return self._norm(ops.outputs(x, batch))

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            raise InvalidRequest("This model only makes embeddings.", param="model")
        if self._design.logits_scale != 1:
            hidden = self._ops.add(hidden, hidden, self._design.logits_scale - 1)
        return self._head(hidden)


def _head(config: ModelConfig, weights: Weights, table: str, embedding: Weight) -> Linear | None:
    if not config.generates:
        return None
    shape = config.vocab_size, config.hidden_size
    if (HEAD in weights or config.tied is not False) and head_is_table(weights.stored):
        return Linear(weights.ops, embedding) if weights.split.size == 1 else weights.table_share(table, shape[0])
    if config.tied and weights.stored[HEAD].shape == shape:  # a tied head may lie as the table does, in Paddle too
        weights = replace(weights, transposed=False)
    return weights.spread("lm_head", *shape)
