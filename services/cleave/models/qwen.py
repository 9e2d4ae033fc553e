"""Qwen2 and 2.5 (biased queries, keys and values), Qwen3 (normed queries and keys) and Qwen3-MoE."""

from typing import Annotated

from pydantic import AliasChoices, Field, PositiveInt

from cleave.checkpoint.files import Section, parse
from cleave.models.layers import DecoderLayer, Mlp, SelfAttention, dense_mlp, pre_norm
from cleave.models.llama import LlamaConfig
from cleave.models.moe import check_routing, moe, numbered_experts
from cleave.models.transformer import Transformer
from cleave.models.weights import Weights
from cleave.ops.base import Routing


class Qwen3MoeConfig(Section):
    num_experts: Annotated[PositiveInt, Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))]
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: frozenset[int] = frozenset()


class Qwen2(Transformer):
    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        attention = SelfAttention(self.config, weights, index, self.rotary, bias=True, out_bias=False)
        return pre_norm(self.config, weights, attention, dense_mlp(self.config, weights))


class Qwen3(Transformer):
    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        config, own = self.config, parse(LlamaConfig, self.config.text)
        attention = SelfAttention(config, weights, index, self.rotary, bias=own.attention_bias, qk_norm=True)
        mlp = self.make_moe(weights.under("mlp"), index) or dense_mlp(config, weights, bias=own.mlp_bias)
        return pre_norm(config, weights, attention, mlp)

    def make_moe(self, mlp: Weights, index: int) -> Mlp | None:
        return None


class Qwen3Moe(Qwen3):
    def make_moe(self, mlp: Weights, index: int) -> Mlp | None:
        own, hidden = parse(Qwen3MoeConfig, self.config.text), self.config.hidden_size
        check_routing(own.num_experts_per_tok, own.num_experts, self.config.activation)
        if index in own.mlp_only_layers or (index + 1) % own.decoder_sparse_step:
            return None
        router = mlp.linear("gate", own.num_experts, hidden, exact=True)
        experts = numbered_experts(mlp.under("experts"), range(own.num_experts), hidden, own.moe_intermediate_size)
        return moe(router, Routing(own.num_experts_per_tok, normalize=own.norm_topk_prob), experts)
