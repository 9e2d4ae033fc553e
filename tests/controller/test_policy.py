"""The scaling policy, on loads whose right answers can be worked out by hand."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cleave.controller.demand import DecodeLoad, PrefillLoad
from cleave.controller.policy import Fleet, Policy
from cleave.controller.settings import ControllerSettings
from cleave.errors import StartupError

TARGETS = {"target_kv_use": 0.5, "target_prefill_use": 0.5, "target_queued_tokens": 1000}


def prefill(workers, busy=0, prompts=None, tokens=0, seconds=0.0):
    return PrefillLoad(workers, busy, busy if prompts is None else prompts, tokens, seconds)


def decode(workers, kv=0.0, streams=None, itl=0.0):
    return DecodeLoad(workers, workers * 10 if streams is None else streams, workers * 1000, kv, itl)


def policy(**settings):
    both = {"prefill_deployment": "prefill", "decode_deployment": "decode", "prefill_max": 100, "decode_max": 100}
    return Policy(ControllerSettings(**both | TARGETS | settings))


def of_models(budget, **fleets):
    """For the decode workers of several models."""
    specs = [json.dumps({"deployment": name, "role": "decode", "max": 100} | own) for name, own in fleets.items()]
    return Policy(ControllerSettings(fleet=specs, gpu_budget=budget, **TARGETS))


def watch(policy, seconds, start=0, **fleets):
    """The decisions after these fleets have been seen every five seconds."""
    fleets = {"prefill": Fleet(1, prefill(1)), "decode": Fleet(1, decode(1))} | fleets
    return [policy.decide(now, fleets) for now in range(start, start + seconds + 1, 5)][-1]


@pytest.mark.parametrize(
    ("load", "replicas", "reason"),
    [
        (prefill(4, busy=4, prompts=30, tokens=11_000), 11, "11000 prompt tokens"),
        (prefill(4, busy=4, prompts=30, seconds=4), 10, "TTFT is 4.00 s"),  # 4 x 4 / (2 x 0.85)
        (prefill(4, busy=3), 6, "3 of 4 workers are busy"),
        (decode(4, kv=0.75), 6, "KV use is 75%"),
        (decode(4, itl=0.2), 10, "200 ms, against 100 ms"),  # 4 x 0.2 / (0.1 x 0.85)
        (decode(4, streams=4500), 9, "4500 streams want 4000 slots"),
    ],
)
def test_each_signal_scales_its_role_and_is_named(load, replicas, reason):
    role = "prefill" if isinstance(load, PrefillLoad) else "decode"
    decision = watch(policy(), 20, **{role: Fleet(4, load)})[role]
    assert decision.replicas == replicas
    assert reason in decision.reason


@pytest.mark.parametrize(
    ("role", "load"),
    [
        ("prefill", prefill(4, busy=1, tokens=100_000)),  # one long prompt
        ("prefill", prefill(4, busy=2, seconds=60)),  # slow, though no prompt waits
        ("decode", decode(4, streams=4, itl=5)),  # slow, though each stream has a worker
    ],
)
def test_no_worker_is_added_that_could_not_help(role, load):
    assert watch(policy(), 60, **{role: Fleet(4, load)})[role].replicas == 4


def test_one_reading_does_not_scale():
    assert watch(policy(), 0, decode=Fleet(4, decode(4, kv=1)))["decode"].replicas == 4


def test_workers_that_are_loading_are_not_ordered_twice():
    assert watch(policy(), 120, decode=Fleet(8, decode(4, kv=1)))["decode"].replicas == 8


def test_a_backlog_at_most_triples_the_workers():
    assert watch(policy(), 60, prefill=Fleet(4, prefill(4, 4, 500, 500_000)))["prefill"].replicas == 12


def test_workers_that_are_slow_to_load_are_kept_while_the_rest_are_swamped():
    assert watch(policy(), 900, prefill=Fleet(40, prefill(2, 2, 500, 500_000)))["prefill"].replicas == 40


def test_workers_go_only_after_a_whole_window_of_low_demand():
    scaling, quiet = policy(), Fleet(8, decode(8, kv=0.125))
    watch(scaling, 400, decode=Fleet(8, decode(8, kv=0.5)))
    assert watch(scaling, 290, 405, decode=quiet)["decode"].replicas == 8
    assert watch(scaling, 30, 700, decode=quiet)["decode"].replicas == 2


def test_stale_data_holds_still_and_starts_the_window_again():
    scaling, quiet = policy(), Fleet(8, decode(8))
    watch(scaling, 290, decode=quiet)
    assert watch(scaling, 1000, 295, decode=Fleet(8, None))["decode"].replicas == 8
    assert watch(scaling, 295, 1300, decode=quiet)["decode"].replicas == 8
    assert watch(scaling, 0, 1600, decode=quiet)["decode"].replicas == 1


def test_time_in_which_nothing_was_read_does_not_count_as_quiet():
    scaling, quiet = policy(), Fleet(8, decode(8))
    watch(scaling, 10, decode=quiet)
    assert watch(scaling, 10, 1000, decode=quiet)["decode"].replicas == 8


def test_a_rollout_may_grow_and_not_shrink():
    assert watch(policy(), 600, decode=Fleet(8, decode(8), rolling=True))["decode"].replicas == 8
    assert watch(policy(), 20, decode=Fleet(8, decode(8, kv=1), rolling=True))["decode"].replicas == 16


def test_with_a_silent_pod_a_role_may_grow_and_not_shrink():
    decision = watch(policy(), 600, decode=Fleet(8, decode(7), silent=1))["decode"]
    assert (decision.replicas, decision.unsure) == (8, True)
    assert watch(policy(), 20, decode=Fleet(8, decode(7, kv=1), silent=1))["decode"].replicas == 14


@pytest.mark.parametrize(("silent", "gives"), [(0, True), (1, False)])
def test_a_role_with_a_silent_pod_gives_no_gpu_away(silent, gives):
    scaling = policy(gpu_budget=10, prefill_gpus=1, decode_gpus=1)
    fleets = {"prefill": Fleet(8, prefill(8 - silent, busy=1), silent=silent), "decode": Fleet(2, decode(2, kv=1))}
    assert (watch(scaling, 20, **fleets)["prefill"].replicas < 8) == gives


def test_bounds_hold_even_without_data():
    decisions = watch(policy(prefill_min=3, decode_max=5), 0, prefill=Fleet(1, None), decode=Fleet(9, None))
    assert (decisions["prefill"].replicas, decisions["decode"].replicas) == (3, 5)


def test_reaching_the_maximum_is_reported():
    decision = watch(policy(decode_max=5), 20, decode=Fleet(4, decode(4, kv=1)))["decode"]
    assert (decision.replicas, decision.short) == (5, True)


def test_free_gpus_go_to_the_role_under_more_strain():
    scaling = policy(gpu_budget=10, prefill_gpus=1, decode_gpus=1)
    decisions = watch(scaling, 20, prefill=Fleet(4, prefill(4, busy=3)), decode=Fleet(4, decode(4, kv=1)))
    assert (decisions["prefill"].replicas, decisions["decode"].replicas) == (4, 6)
    assert "budget of 10 GPUs" in decisions["prefill"].reason


def test_gpus_change_hands_only_when_their_pods_have_gone():
    scaling, full = policy(gpu_budget=8, prefill_gpus=1, decode_gpus=1), Fleet(2, decode(2, kv=1))

    def sizes(start, prefill):
        decisions = watch(scaling, 20, start, prefill=prefill, decode=full)
        return decisions["prefill"].replicas, decisions["decode"].replicas

    assert sizes(0, Fleet(6, prefill(6, busy=1))) == (4, 2)
    assert sizes(25, Fleet(4, prefill(4, busy=1), leaving=2)) == (4, 2)
    assert sizes(50, Fleet(4, prefill(4, busy=1))) == (4, 4)


def test_a_role_whose_load_is_unknown_keeps_its_gpus():
    scaling = policy(gpu_budget=8, prefill_gpus=1, decode_gpus=1)
    assert watch(scaling, 60, prefill=Fleet(6, None), decode=Fleet(2, decode(2, kv=1)))["prefill"].replicas == 6


def sizes_after(scaling, **fleets):
    return {name: decision.replicas for name, decision in watch(scaling, 20, **fleets).items()}


def test_a_model_may_have_targets_of_its_own():
    full = Fleet(4, decode(4, kv=1))
    assert sizes_after(of_models(None, a={}, b={"target-kv-use": 0.8}), a=full, b=full) == {"a": 8, "b": 5}


def test_a_large_worker_gets_its_gpus_from_several_idle_models_and_none_from_a_busy_one():
    scaling = of_models(14, large={"gpus": 4, "max": 2}, a={"gpus": 1}, b={"gpus": 1}, busy={"gpus": 1})
    idle, busy = Fleet(3, decode(3)), Fleet(4, decode(4, kv=0.5))
    sizes = sizes_after(scaling, large=Fleet(1, decode(1, kv=1)), a=idle, b=idle, busy=busy)
    assert sizes == {"large": 1, "a": 1, "b": 1, "busy": 4}
    idle = Fleet(1, decode(1))
    assert sizes_after(scaling, large=Fleet(1, decode(1, kv=1)), a=idle, b=idle, busy=busy)["large"] == 2


def test_a_model_that_cannot_grow_keeps_no_other_from_free_gpus():
    scaling = of_models(11, large={"gpus": 8}, small={"gpus": 1})
    sizes = sizes_after(scaling, large=Fleet(1, decode(1, kv=1)), small=Fleet(2, decode(2, kv=0.75)))
    assert sizes == {"large": 1, "small": 3}


def test_a_new_models_minimum_comes_out_of_the_least_strained():
    scaling = of_models(8, busy={"gpus": 1}, calm={"gpus": 1}, new={"gpus": 2})
    sizes = sizes_after(scaling, busy=Fleet(4, decode(4, 0.5)), calm=Fleet(4, decode(4, 0.1)), new=Fleet(1, None))
    assert sizes == {"busy": 4, "calm": 2, "new": 1}


@given(st.lists(st.tuples(st.integers(1, 4), *[st.integers(1, 30)] * 2), min_size=2, max_size=5), st.integers(0, 40))
def test_steady_demand_settles_within_the_budget(fleets, spare):
    gpus, sizes, demand = ({f"m{at}": fleet[part] for at, fleet in enumerate(fleets)} for part in range(3))
    budget = sum(gpus.values()) + spare
    scaling, history = of_models(budget, **{name: {"gpus": count} for name, count in gpus.items()}), []
    for now in range(0, 1800, 30):
        seen = {name: Fleet(size, decode(size, demand[name] / size / 2, 100)) for name, size in sizes.items()}
        sizes = {name: decision.replicas for name, decision in scaling.decide(now, seen).items()}
        history.append(tuple(sizes.values()))
        assert min(sizes.values()) >= 1
        assert (free := budget - sum(sizes[name] * gpus[name] for name in sizes)) >= 0
    assert len(set(history[-12:])) == 1
    assert all(gpus[name] > free for name in sizes if demand[name] > sizes[name] * 1.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefill_deployment": None, "decode_deployment": None}, "nothing to scale"),
        ({"decode_min": 5, "decode_max": 4}, "decode: the minimum of 5 is above"),
        ({"fleet": ['{"deployment": "decode", "role": "decode"}']}, "decode is given twice"),
        ({"gpu_budget": 4}, "no effect"),
        ({"gpu_budget": 4, "decode_gpus": 2, "decode_min": 3}, "less than the 6 GPUs"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(settings, message):
    with pytest.raises(StartupError, match=message):
        policy(**settings)
