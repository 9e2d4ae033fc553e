"""The layers that families are made of. Each takes its weights when it is built."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from cleave.errors import StartupError
from cleave.models.parallel import Split
from cleave.models.weights import Linear, Weights
from cleave.ops.base import Activation, Attention, Batch, Read, Routing, Tensor, Weight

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
    """Causal attention over the paged cache. A rank attends with its own heads."""

    def __init__(self, weights: Weights, hidden: int, attention: Attention, *, qkv_bias: bool, out_bias: bool) -> None:
        split, heads, kv_heads = weights.split, attention.heads, attention.kv_heads
        queries, keys = split.head_share(heads, attention.head_size), split.head_share(kv_heads, attention.head_size)
        self._weights, self._width = weights, queries.outputs
        self._attention = replace(attention, heads=len(split.heads(heads)), kv_heads=len(split.heads(kv_heads)))
        parts = {"q_proj": queries.outputs, "k_proj": keys.outputs, "v_proj": keys.outputs}
        if "qkv_proj.weight" in weights:
            parts = {"qkv_proj": sum(parts.values())}
        self._qkv = weights.shared(parts, [queries, keys, keys], hidden, bias=qkv_bias)
        self._out = weights.spread("o_proj", hidden, queries.outputs, bias=out_bias)

    def __call__(self, x: Tensor, cache: Tensor, layer: int, batch: Batch) -> Tensor:
        own = self._weights.ops.paged_attention(self._qkv(x), self._attention, cache, layer, batch)
        return self._out(self._weights.gather(own, self._width))


class GatedMlp:
    def __init__(
        self, weights: Weights, hidden: int, width: int, activation: Activation = "silu", *, bias: bool = False
    ) -> None:
        self._weights, self._width, self._activation = weights, width, activation
        shares = [weights.split.share(width)] * 2
        self._gate_up = weights.shared(_gate_and_up(weights, width), shares, hidden, bias=bias)
        self._down = weights.spread("down_proj", hidden, width, bias=bias)

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        own = self._weights.ops.gate(self._gate_up(x), self._activation)
        return self._down(self._weights.gather(own, self._width))


@dataclass(frozen=True)
class Stacks:
    """A layer's experts as one rank has them: those that are `held`, or else a share of each."""

    gate_up: Weight
    down: Weight
    held: range | None


class Experts:
    """Routed experts, beside any that every token uses."""

    def __init__(self, router: Linear, routing: Routing, stacks: Stacks, shared: GatedMlp | None = None) -> None:
        self._ops, self._router, self._stacks, self._shared = router.ops, router, stacks, shared
        self._routing = replace(routing, held=stacks.held)

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        routed = self._ops.experts(x, self._router(x), self._routing, self._stacks.gate_up, self._stacks.down, batch)
        return self._ops.add(routed, self._shared(x)) if self._shared else routed


def expert_stacks(weights: Weights, experts: range, hidden: int, width: int) -> Stacks:
    """Of numbered experts, or of experts that transformers saved stacked."""
    if "gate_up_proj" in weights:
        return saved_stacks(weights, ("gate_up_proj", "down_proj"), len(experts), hidden, width)
    split, each = _split_of_each(weights, len(experts)), [weights.under(str(number)) for number in experts]
    gate_up = [expert.reader(_gate_and_up(expert, width), [split.share(width)] * 2, hidden) for expert in each]
    down = [expert.reader({"down_proj": hidden}, [split.share(hidden)], width) for expert in each]
    name = f"{experts.start}-{experts.stop}"
    return _load_stacks(weights, (f"{name}.gate_up", f"{name}.down"), gate_up, down)


def saved_stacks(weights: Weights, names: tuple[str, str], count: int, hidden: int, width: int) -> Stacks:
    """Of experts in two tensors with these names."""
    split = _split_of_each(weights, count)
    gate_up = weights.stack_readers(names[0], count, [split.share(width)] * 2, hidden)
    return _load_stacks(weights, names, gate_up, weights.stack_readers(names[1], count, [split.share(hidden)], width))


def check_routing(top_k: int, experts: int, activation: Activation) -> None:
    if top_k > experts:
        raise StartupError(f"config.json chooses {top_k} experts for each token, but there are only {experts}.")
    if activation != "silu":
        raise StartupError(f"config.json: experts with the hidden_act {activation} are not supported.")


def _split_of_each(weights: Weights, count: int) -> Split:
    return Split() if weights.split.experts(count) else weights.split


def _load_stacks(weights: Weights, names: tuple[str, str], gate_up: list[Read], down: list[Read]) -> Stacks:
    held = weights.split.experts(len(down))
    own = held or range(len(down))

    def load(name: str, readers: list[Read]) -> Weight:
        name = weights.split.label(weights.prefix + name + (" whole" if held else ""))
        return weights.ops.load_experts(name, len(own), lambda index: readers[own[index]]())

    return Stacks(load(names[0], gate_up), load(names[1], down), held)


def _gate_and_up(weights: Weights, width: int) -> dict[str, int]:
    if "up_gate_proj.weight" in weights:  # despite Paddle's name, the gate comes first
        return {"up_gate_proj": 2 * width}
    return {"gate_proj": width, "up_proj": width}
