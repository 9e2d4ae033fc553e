"""ERNIE 4.5, dense and MoE: RoPE on neighbouring pairs, and a router whose bias affects only its choice."""

from functools import cached_property, partial, reduce

from pydantic import NonNegativeInt, PositiveInt

from cleave.checkpoint.files import Section, parse
from cleave.models.layers import DecoderLayer, GatedMlp, Mlp, SelfAttention, dense_mlp, pre_norm
from cleave.models.moe import check_routing, moe, numbered_experts
from cleave.models.rope import make_rotary
from cleave.models.transformer import Transformer
from cleave.models.weights import Weights
from cleave.ops.base import Batch, Ops, Rotary, Routing, Tensor


class ErnieConfig(Section):
    use_bias: bool = False


class ErnieMoeConfig(ErnieConfig):
    moe_num_experts: PositiveInt
    moe_k: PositiveInt
    moe_intermediate_size: PositiveInt
    moe_num_shared_experts: NonNegativeInt | None = None
    moe_layer_start_index: NonNegativeInt = 1
    moe_layer_end_index: int = -1  # inclusive; -1 is the last layer
    moe_layer_interval: PositiveInt = 1


class Ernie(Transformer):
    prefixes = ("model", "ernie")

    @cached_property
    def rotary(self) -> Rotary:
        return make_rotary(self.config, interleaved=True)

    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        config, bias = self.config, parse(ErnieConfig, self.config.text).use_bias
        attention = SelfAttention(config, weights, index, self.rotary, bias=bias)
        mlps = self.make_moes(weights.under("mlp"), index) or [dense_mlp(config, weights, bias=bias)]
        return pre_norm(config, weights, attention, partial(_summed, weights.ops, mlps))

    def make_moes(self, mlp: Weights, index: int) -> list[Mlp]:
        """A layer's routed and shared experts, whose outputs are summed. A dense layer has none."""
        return []


class ErnieMoe(Ernie):
    def make_moes(self, mlp: Weights, index: int) -> list[Mlp]:
        own, hidden = parse(ErnieMoeConfig, self.config.text), self.config.hidden_size
        count, width, shared = own.moe_num_experts, own.moe_intermediate_size, own.moe_num_shared_experts
        check_routing(own.moe_k, count, self.config.activation)
        last = self.config.layers if own.moe_layer_end_index == -1 else own.moe_layer_end_index
        if not own.moe_layer_start_index <= index <= last or (index + 1) % own.moe_layer_interval:
            return []
        bias = mlp.under_any("moe_statics", "gate.moe_statics").array("e_score_correction_bias", 1, count)
        routing = Routing(own.moe_k, normalize=True, selection_bias=mlp.ops.tensors.from_numpy(bias[0]))
        router = mlp.linear("gate", count, hidden, exact=True)
        parts = [moe(router, routing, numbered_experts(mlp.under("experts"), range(count), hidden, width))]
        if shared is None:  # left out, it means none to FastDeploy and two to transformers
            shared = 2 if "shared_experts.down_proj.weight" in mlp else 0
        if shared:
            parts.append(GatedMlp(mlp.under("shared_experts"), hidden, shared * width, bias=own.use_bias))
        return parts


def _summed(ops: Ops, mlps: list[Mlp], x: Tensor, batch: Batch) -> Tensor:
    return reduce(ops.add, (mlp(x, batch) for mlp in mlps))
