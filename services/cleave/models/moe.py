"""The mixture-of-experts layer, and the ways in which checkpoints store experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cleave.errors import StartupError
from cleave.models.layers import Mlp, gate_and_up
from cleave.models.parallel import Sharding
from cleave.models.weights import Linear, Weights
from cleave.ops.base import Activation, Lora, Read, Routing, Weight


class Experts(NamedTuple):
    """A layer's experts as one rank has them: those that are `held`, or else a shard of each."""

    gate_up: Weight
    down: Weight
    held: range | None
    lora: Callable[[], Lora | None]  # their updates in the pass that is running


def moe(router: Linear, routing: Routing, experts: Experts) -> Mlp:
    routing = replace(routing, held=experts.held)
    return lambda x, batch: router.ops.experts(
        x, router(x), routing, experts.gate_up, experts.down, batch, experts.lora()
    )


def numbered_experts(weights: Weights, numbers: range, hidden: int, width: int) -> Experts:
    """Each under its number, unless transformers saved them stacked."""
    if "gate_up_proj" in weights:
        return stacked_experts(weights, ("gate_up_proj", "down_proj"), len(numbers), hidden, width)
    sharding, each = _sharding_of_each(weights, len(numbers)), [weights.under(str(number)) for number in numbers]
    gate_up = [expert.reader(gate_and_up(expert, width), [sharding.shard(width)] * 2, hidden) for expert in each]
    down = [expert.reader({"down_proj": hidden}, [sharding.shard(hidden)], width) for expert in each]
    name = f"{numbers.start}-{numbers.stop}"
    return _load(weights, (f"{name}.gate_up", f"{name}.down"), gate_up, down, numbers, hidden, width)


def stacked_experts(weights: Weights, names: tuple[str, str], count: int, hidden: int, width: int) -> Experts:
    """In two tensors with these names."""
    sharding = _sharding_of_each(weights, count)
    gate_up = weights.stack_readers(names[0], count, [sharding.shard(width)] * 2, hidden)
    down = weights.stack_readers(names[1], count, [sharding.shard(hidden)], width)
    return _load(weights, names, gate_up, down, range(count), hidden, width)


def check_routing(top_k: int, experts: int, activation: Activation) -> None:
    if top_k > experts:
        raise StartupError(f"config.json chooses {top_k} experts for each token, but there are only {experts}.")
    if activation != "silu":
        raise StartupError(f"config.json: experts with the hidden_act {activation} are not supported.")


def _sharding_of_each(weights: Weights, count: int) -> Sharding:
    return Sharding() if weights.sharding.experts(count) else weights.sharding


def _load(
    weights: Weights,
    names: tuple[str, str],
    gate_up: list[Read],
    down: list[Read],
    numbers: range,
    hidden: int,
    width: int,
) -> Experts:
    held = weights.sharding.experts(len(down))
    own = held or range(len(down))

    def load(name: str, readers: list[Read]) -> Weight:
        name = weights.sharding.label(weights.prefix + name + (" whole" if held else ""))
        return weights.ops.load_experts(name, len(own), lambda index: readers[own[index]]())

    each = [f"{weights.prefix.removesuffix('experts.')}experts.{number}" for number in numbers]  # as adapters name them
    layers = weights.lora.add_experts(each, own, _sharding_of_each(weights, len(down)), hidden, width)
    return Experts(load(names[0], gate_up), load(names[1], down), held, partial(weights.lora.of_experts, layers))
