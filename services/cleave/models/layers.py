"""The layers that families are made of. Each takes its weights when it is built."""

from collections.abc import Callable

from cleave.errors import StartupError
from cleave.models.weights import Linear, Weights
from cleave.ops.base import Activation, Attention, Batch, Routing, Tensor, Weight

# What follows attention in a decoder layer.
Mlp = Callable[[Tensor, Batch], Tensor]


class RMSNorm:
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        self._ops, self._eps = weights.ops, eps
        self._weight = weights.vector("weight", size)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.rms_norm(x, self._weight, self._eps)


class LayerNorm:
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        self._ops, self._eps = weights.ops, eps
        weight, bias = ("gamma", "beta") if "gamma" in weights else ("weight", "bias")  # the first BERTs' names
        self._weight, self._bias = weights.vector(weight, size), weights.vector(bias, size)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.layer_norm(x, self._weight, self._bias, self._eps)


class SelfAttention:
    """Causal attention over the paged cache."""

    def __init__(self, weights: Weights, hidden: int, attention: Attention, *, qkv_bias: bool, out_bias: bool) -> None:
        self._ops, self._attention = weights.ops, attention
        queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        if "qkv_proj.weight" in weights:
            parts = {"qkv_proj": queries + 2 * keys}
        self._qkv = weights.fused(parts, hidden, bias=qkv_bias)
        self._out = weights.linear("o_proj", hidden, queries, bias=out_bias)

    def __call__(self, x: Tensor, cache: Tensor, layer: int, batch: Batch) -> Tensor:
        return self._out(self._ops.paged_attention(self._qkv(x), self._attention, cache, layer, batch))


class GatedMlp:
    def __init__(
        self, weights: Weights, hidden: int, width: int, activation: Activation = "silu", *, bias: bool = False
    ) -> None:
        self._ops, self._activation = weights.ops, activation
        self._gate_up = weights.fused(_gate_and_up(weights, width), hidden, bias=bias)
        self._down = weights.linear("down_proj", hidden, width, bias=bias)

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        return self._down(self._ops.gate(self._gate_up(x), self._activation))


class Experts:
    """Routed experts, beside any that every token uses."""

    def __init__(
        self, router: Linear, routing: Routing, stacks: tuple[Weight, Weight], shared: GatedMlp | None = None
    ) -> None:
        self._ops, self._router, self._routing, self._shared = router.ops, router, routing, shared
        self._gate_up, self._down = stacks

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        routed = self._ops.experts(x, self._router(x), self._routing, self._gate_up, self._down)
        return self._ops.add(routed, self._shared(x)) if self._shared else routed


def expert_stacks(weights: Weights, experts: range, hidden: int, width: int) -> tuple[Weight, Weight]:
    """The gate-and-up and down matrices of numbered experts, or of experts that transformers saved stacked."""
    count = len(experts)
    if "gate_up_proj" in weights:
        return weights.stack("gate_up_proj", count, 2 * width, hidden), weights.stack("down_proj", count, hidden, width)
    each = [weights.under(str(number)) for number in experts]
    gate_up = [expert.reader(_gate_and_up(expert, width), hidden) for expert in each]
    down = [expert.reader({"down_proj": hidden}, width) for expert in each]
    name = f"{weights.prefix}{experts.start}-{experts.stop}"
    return (
        weights.ops.load_experts(f"{name}.gate_up", count, lambda index: gate_up[index]()),
        weights.ops.load_experts(f"{name}.down", count, lambda index: down[index]()),
    )


def check_routing(top_k: int, experts: int, activation: Activation) -> None:
    if top_k > experts:
        raise StartupError(f"config.json chooses {top_k} experts for each token, but there are only {experts}.")
    if activation != "silu":
        raise StartupError(f"config.json: experts with the hidden_act {activation} are not supported.")


def _gate_and_up(weights: Weights, width: int) -> dict[str, int]:
    if "up_gate_proj.weight" in weights:  # despite Paddle's name, the gate comes first
        return {"up_gate_proj": 2 * width}
    return {"gate_proj": width, "up_proj": width}
