"""BERT, RoBERTa and XLM-RoBERTa: the bodies of embedders such as MiniLM, BGE and E5, and of cross-encoders."""

from typing import Literal, NamedTuple

import numpy as np
from pydantic import PositiveInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse
from cleave.checkpoint.source import Checkpoint
from cleave.models.base import Encoder
from cleave.models.layers import layer_norm
from cleave.models.weights import Weights
from cleave.ops.base import Attention, Batch, Floats, Ints, Tensor
from cleave.settings import Settings


class BertConfig(Section):
    type_vocab_size: PositiveInt = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


class AttentionNames(NamedTuple):
    """Of the tensors under a layer's `attention`."""

    inputs: str = "self"
    qkv: tuple[str, ...] = ("query", "key", "value")
    output: str = "output.dense"
    norm: str = "output.LayerNorm"


class BertLayer:
    def __init__(self, config: ModelConfig, weights: Weights, attention: Attention, names: AttentionNames) -> None:
        hidden, width, eps = config.hidden_size, config.intermediate_size, config.norm_eps
        self._ops, self._activation, self._attention = weights.ops, config.activation, attention
        own = weights.under("attention")
        self._qkv = own.under(names.inputs).fused(dict.fromkeys(names.qkv, hidden), hidden, bias=True)
        self._out = own.linear(names.output, hidden, hidden, bias=True)
        self._attention_norm = layer_norm(own.under(names.norm), hidden, eps)
        self._up = weights.linear("intermediate.dense", width, hidden, bias=True)
        self._down = weights.linear("output.dense", hidden, width, bias=True)
        self._mlp_norm = layer_norm(weights.under("output.LayerNorm"), hidden, eps)

    def __call__(self, x: Tensor, starts: Ints) -> Tensor:
        ops = self._ops
        x = self._attention_norm(ops.add(x, self._out(ops.full_attention(self._qkv(x), self._attention, starts))))
        return self._mlp_norm(ops.add(x, self._down(ops.elementwise(self._activation, self._up(x)))))


class Bert(Encoder):
    prefix = "bert"
    names = AttentionNames()

    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: Settings) -> None:
        self.config = config = checkpoint.config
        self._ops, hidden = weights.ops, config.hidden_size
        body = weights.under_any(self.prefix, "")
        tables = body.under("embeddings")
        self._words = tables.table("word_embeddings", config.vocab_size, hidden)
        self._segments = self.segment_table(tables)
        self._positions = tables.array("position_embeddings.weight", config.positions, hidden)
        self._norm = layer_norm(tables.under("LayerNorm"), hidden, config.norm_eps)
        attention, layers = self.make_attention(body.under("encoder")), body.under("encoder.layer")
        self._layers = [BertLayer(config, layers.under(str(at)), attention, self.names) for at in range(config.layers)]

    def segment_table(self, tables: Weights) -> Floats:
        """[segment ids, hidden]"""
        rows = parse(BertConfig, self.config.text).type_vocab_size
        return tables.array("token_type_embeddings.weight", rows, self.config.hidden_size)

    def make_attention(self, encoder: Weights) -> Attention:
        """One for all layers."""
        return Attention(self.config.heads, self.config.heads, self.config.head_size, self.config.head_size**-0.5)

    def forward(self, batch: Batch, segment_ids: Ints) -> Tensor:
        ops = self._ops
        # A model with one segment, such as RoBERTa, has a whole pair in it.
        places = self._positions[self._position_ids(batch)] + self._segments.take(segment_ids, axis=0, mode="clip")
        x = self._norm(ops.add(ops.embed(self._words, batch), ops.tensors.from_numpy(places)))
        for layer in self._layers:
            x = layer(x, batch.starts)
        return x

    def _position_ids(self, batch: Batch) -> Ints:
        if (padding := self.config.padding_position) is None:
            return batch.positions
        counts = batch.token_ids != padding
        counted = np.concatenate([[0], np.cumsum(counts)])
        own = counted[1:] - np.repeat(counted[batch.starts[:-1]], np.diff(batch.starts))
        position_ids: Ints = padding + own * counts
        return position_ids


class Roberta(Bert):
    prefix = "roberta"
