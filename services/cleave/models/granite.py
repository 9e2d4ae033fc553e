"""Granite MoE: Llama with experts in every layer, and a multiplier at each stage."""

from pydantic import PositiveFloat, PositiveInt

from cleave.checkpoint.files import parse
from cleave.checkpoint.source import Checkpoint
from cleave.models.layers import DecoderLayer, SelfAttention, pre_norm
from cleave.models.llama import LlamaConfig
from cleave.models.moe import check_routing, moe, numbered_experts, stacked_experts
from cleave.models.transformer import Transformer
from cleave.models.weights import Weights
from cleave.ops.base import Ints, Routing, Tensor
from cleave.settings import Settings


class GraniteConfig(LlamaConfig):
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


class GraniteMoe(Transformer):
    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: Settings) -> None:
        self._own = own = parse(GraniteConfig, checkpoint.config.text)
        check_routing(own.num_experts_per_tok, own.num_local_experts, checkpoint.config.activation)
        self.embedding_scale = own.embedding_multiplier
        super().__init__(checkpoint, weights, settings)

    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        config, own, sparse = self.config, self._own, weights.under("block_sparse_moe")
        count, hidden, width = own.num_local_experts, config.hidden_size, config.intermediate_size
        scale = own.attention_multiplier
        attention = SelfAttention(config, weights, index, self.rotary, bias=own.attention_bias, scale=scale)
        if "router.weight" in sparse:  # saved under the names that transformers 5 uses in memory
            router = sparse.linear("router", count, hidden, exact=True)
            experts = numbered_experts(sparse.under("experts"), range(count), hidden, width)
        else:
            experts = stacked_experts(sparse, ("input_linear.weight", "output_linear.weight"), count, hidden, width)
            router = sparse.linear("router.layer", count, hidden, exact=True)
        # Granite takes the softmax of the chosen logits, which equals the whole softmax normalized over them.
        mlp = moe(router, Routing(own.num_experts_per_tok, normalize=True), experts)
        return pre_norm(config, weights, attention, mlp, own.residual_multiplier)

    def logits(self, hidden: Tensor, adapters: Ints | None = None) -> Tensor:
        scale = 1 / self._own.logits_scaling
        return super().logits(hidden if scale == 1 else self._ops.add(hidden, hidden, scale - 1), adapters)
