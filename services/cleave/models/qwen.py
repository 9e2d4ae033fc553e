"""Qwen2 and 2.5 (biased queries, keys and values), Qwen3 (normed queries and keys) and Qwen3-MoE."""

from dataclasses import replace
from typing import Annotated

from pydantic import AliasChoices, Field, PositiveInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse
from cleave.models import llama
from cleave.models.layers import Experts, check_routing, expert_stacks
from cleave.models.transformer import Design
from cleave.models.weights import Weights
from cleave.ops.base import Routing


class _Mixture(Section):
    num_experts: Annotated[PositiveInt, Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))]
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: frozenset[int] = frozenset()


def qwen2_design(config: ModelConfig) -> Design:
    return Design(qkv_bias=True)


def qwen3_design(config: ModelConfig) -> Design:
    return replace(llama.design(config), qk_norm=True)


def qwen3_moe_design(config: ModelConfig) -> Design:
    moe, hidden = parse(_Mixture, config.text), config.hidden_size
    check_routing(moe.num_experts_per_tok, moe.num_experts, config.activation)

    def experts(layer: Weights, index: int) -> Experts | None:
        if index in moe.mlp_only_layers or (index + 1) % moe.decoder_sparse_step:
            return None
        return Experts(
            layer.linear("mlp.gate", moe.num_experts, hidden, exact=True),
            Routing(moe.num_experts_per_tok, normalize=moe.norm_topk_prob),
            expert_stacks(layer.under("mlp.experts"), range(moe.num_experts), hidden, moe.moe_intermediate_size),
        )

    return replace(qwen3_design(config), experts=experts)
