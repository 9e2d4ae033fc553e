"""BERT, as the body of embedders such as MiniLM, BGE and E5."""

from typing import Literal

from pydantic import PositiveInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse
from cleave.checkpoint.source import Checkpoint
from cleave.models.base import Encoder
from cleave.models.layers import layer_norm
from cleave.models.weights import Weights
from cleave.ops.base import Attention, Batch, Ints, Tensor
from cleave.settings import Settings


class BertConfig(Section):
    type_vocab_size: PositiveInt = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


class BertLayer:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        hidden, width, eps = config.hidden_size, config.intermediate_size, config.norm_eps
        self._ops, self._activation = weights.ops, config.activation
        self._attention = Attention(config.heads, config.heads, config.head_size, config.head_size**-0.5)
        qkv = dict.fromkeys(("query", "key", "value"), hidden)
        self._qkv = weights.under("attention.self").fused(qkv, hidden, bias=True)
        self._out = weights.linear("attention.output.dense", hidden, hidden, bias=True)
        self._attention_norm = layer_norm(weights.under("attention.output.LayerNorm"), hidden, eps)
        self._up = weights.linear("intermediate.dense", width, hidden, bias=True)
        self._down = weights.linear("output.dense", hidden, width, bias=True)
        self._mlp_norm = layer_norm(weights.under("output.LayerNorm"), hidden, eps)

    def __call__(self, x: Tensor, starts: Ints) -> Tensor:
        ops = self._ops
        x = self._attention_norm(ops.add(x, self._out(ops.full_attention(self._qkv(x), self._attention, starts))))
        return self._mlp_norm(ops.add(x, self._down(ops.elementwise(self._activation, self._up(x)))))


class Bert(Encoder):
    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: Settings) -> None:
        config, self._ops = checkpoint.config, weights.ops
        fields, hidden = parse(BertConfig, config.text), config.hidden_size
        body = weights.under_any("bert", "")
        tables = body.under("embeddings")
        self._words = tables.table("word_embeddings", config.vocab_size, hidden)
        # A text is always the first segment, so that segment's row goes into the positions' table.
        segment = tables.array("token_type_embeddings.weight", fields.type_vocab_size, hidden)[0]
        self._positions = tables.array("position_embeddings.weight", config.positions, hidden) + segment
        self._norm = layer_norm(tables.under("LayerNorm"), hidden, config.norm_eps)
        self._layers = [BertLayer(config, body.under(f"encoder.layer.{index}")) for index in range(config.layers)]

    def forward(self, batch: Batch) -> Tensor:
        ops = self._ops
        x = self._norm(ops.add(ops.embed(self._words, batch), ops.tensors.from_numpy(self._positions[batch.positions])))
        for layer in self._layers:
            x = layer(x, batch.starts)
        return x
