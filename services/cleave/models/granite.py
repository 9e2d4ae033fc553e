"""Granite MoE: Llama with experts in every layer, and a multiplier at each stage."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse
from cleave.models import llama
from cleave.models.layers import Experts, check_routing, expert_stacks, saved_stacks
from cleave.models.transformer import Design
from cleave.models.weights import Weights
from cleave.ops.base import Routing


class _Fields(Section):
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


def design(config: ModelConfig) -> Design:
    fields = parse(_Fields, config.text)
    count, hidden, width = fields.num_local_experts, config.hidden_size, config.intermediate_size
    check_routing(fields.num_experts_per_tok, count, config.activation)
    # Granite takes the softmax of the chosen logits, which equals the whole softmax normalized over them.
    routing = Routing(fields.num_experts_per_tok, normalize=True)

    def experts(layer: Weights, index: int) -> Experts:
        moe = layer.under("block_sparse_moe")
        if "router.weight" in moe:  # saved under the names that transformers 5 uses in memory
            router = moe.linear("router", count, hidden, exact=True)
            return Experts(router, routing, expert_stacks(moe.under("experts"), range(count), hidden, width))
        stacks = saved_stacks(moe, ("input_linear.weight", "output_linear.weight"), count, hidden, width)
        return Experts(moe.linear("router.layer", count, hidden, exact=True), routing, stacks)

    return replace(
        llama.design(config),
        experts=experts,
        attention_scale=fields.attention_multiplier,
        embedding_scale=fields.embedding_multiplier,
        residual_scale=fields.residual_multiplier,
        logits_scale=1 / fields.logits_scaling,
    )
