"""ERNIE 4.5, dense and MoE: rotation of neighbouring pairs, and a router whose bias affects only its choice."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse
from cleave.models.layers import Experts, GatedMlp, check_routing, expert_stacks
from cleave.models.rope import make_rotary
from cleave.models.transformer import Design
from cleave.models.weights import Weights
from cleave.ops.base import Routing


class _Fields(Section):
    use_bias: bool = False


class _Mixture(Section):
    moe_num_experts: PositiveInt
    moe_k: PositiveInt
    moe_intermediate_size: PositiveInt
    moe_num_shared_experts: NonNegativeInt | None = None
    moe_layer_start_index: NonNegativeInt = 1
    moe_layer_end_index: int = -1  # inclusive; -1 is the last layer
    moe_layer_interval: PositiveInt = 1


def dense_design(config: ModelConfig) -> Design:
    bias = parse(_Fields, config.text).use_bias
    rotary = make_rotary(config, interleaved=True)
    return Design(prefixes=("model", "ernie"), rotary=rotary, qkv_bias=bias, out_bias=bias, mlp_bias=bias)


def moe_design(config: ModelConfig) -> Design:
    dense, moe = dense_design(config), parse(_Mixture, config.text)
    count, hidden, width = moe.moe_num_experts, config.hidden_size, moe.moe_intermediate_size
    last = config.layers if moe.moe_layer_end_index == -1 else moe.moe_layer_end_index
    check_routing(moe.moe_k, count, config.activation)

    def experts(layer: Weights, index: int) -> Experts | None:
        if not moe.moe_layer_start_index <= index <= last or (index + 1) % moe.moe_layer_interval:
            return None
        mlp = layer.under("mlp")
        bias = mlp.under_any("moe_statics", "gate.moe_statics").array("e_score_correction_bias", 1, count)
        shared = moe.moe_num_shared_experts
        if shared is None:  # left out, it means none to FastDeploy and two to transformers
            shared = 2 if "shared_experts.down_proj.weight" in mlp else 0
        return Experts(
            mlp.linear("gate", count, hidden, exact=True),
            Routing(moe.moe_k, normalize=True, selection_bias=mlp.ops.tensors.from_numpy(bias[0])),
            expert_stacks(mlp.under("experts"), range(count), hidden, width),
            GatedMlp(mlp.under("shared_experts"), hidden, shared * width, bias=dense.mlp_bias) if shared else None,
        )

    return replace(dense, experts=experts)
