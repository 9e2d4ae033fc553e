"""KV transfers that end in any order, well or badly, on a pool that is always short of blocks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.jobs import generate, load, make_job, make_start, tokens
from tests.engine.pairs import PREFILL, TRAFFIC, Pair, check_undisturbed


@pytest.fixture(scope="module")
def tight(model):
    flags = {"max_model_len": 80, "kv_cache_memory_bytes": 7 * 8192, "max_num_seqs": 3, "max_num_batched_tokens": 24}
    return {caching: load(model, enable_prefix_caching=caching, **flags) for caching in (False, True)}


def test_decode_asks_only_for_what_it_lacks_and_cached_tokens_are_what_neither_computed(model):
    pair = Pair(load(model), load(model))
    pair.streams.start(0, make_start(make_job(tokens(40), 30), prefill=PREFILL), {})
    pair.finish()
    turn = [*tokens(40), *pair.results[0].token_ids, *tokens(20)]
    pair.streams.start(0, make_start(make_job(turn), 1, indices=(0, 1), prefill=PREFILL), {})
    pair.run()
    assert [(fetch.pinned.first_block, len(fetch.pinned.blocks)) for fetch in pair.fetches] == [(4, 2)]
    pair.finish()
    assert [pair.results[stream].cached_tokens for stream in range(3)] == [0, 32, 32]


@pytest.mark.parametrize(("length", "fetches"), [(1, 0), (21, 0), (22, 1)])
def test_a_short_remainder_is_computed_here(plain, length, fetches):
    pair = Pair(plain, load(plain.engine.checkpoint.folder), local_prefill_tokens=20)
    pair.streams.start(0, make_start(make_job(tokens(length)), prefill=PREFILL), {})
    pair.run()
    assert len(pair.fetches) == fetches


def test_a_cancelled_transfer_keeps_its_blocks_until_it_has_stopped_and_caches_nothing(model, plain):
    pair = Pair(plain, load(model))
    pair.streams.start(0, make_start(make_job(tokens(40)), prefill=PREFILL), {})
    pair.run()
    pair.streams.cancel(0, 0)
    assert pair.aborted == set(pair.fetches) and pair.decode.load().blocks_held == 3
    pair.finish()
    assert pair.decode.load().blocks_cached == 0 and not pair.results


def test_a_preempted_stream_asks_prefill_again_and_does_without_when_it_is_gone(plain, tight):
    pair = Pair(plain, tight[False])
    starts = [make_start(make_job(tokens(30, stream), 45), stream, prefill=PREFILL) for stream in range(2)]
    for start in starts:
        pair.streams.start(0, start, {})
    pair.run()
    pair.deliver()
    pair.deliver()
    pair.run()
    assert pair.fetches[0].missing.token_ids[30:] == pair.results[1].token_ids
    pair.fail()
    pair.finish()
    assert pair.results == generate(plain, *starts)


@settings(max_examples=30)
@given(events=TRAFFIC, caching=st.booleans(), local=st.sampled_from([0, 8]))
def test_any_order_of_events_gives_the_undisturbed_tokens(plain, tight, events, caching, local):
    check_undisturbed(Pair(plain, tight[caching], local_prefill_tokens=local), plain, events)


@pytest.mark.parametrize("length", [32, 33, 40])
def test_the_first_token_after_a_transfer_takes_no_forward_pass(model, plain, monkeypatch, length):
    pair, start = Pair(plain, load(model)), make_start(make_job(tokens(length)), prefill=PREFILL)
    pair.streams.start(0, start)
    pair.run()
    pair.deliver()
    with monkeypatch.context() as patch:
        patch.setattr(pair.decode._runner.model, "forward", None)
        pair.step()
    assert len(pair.results[0].token_ids) == 1
    pair.finish()
    assert pair.results == generate(plain, start) and pair.results[0].cached_tokens == 0


def test_a_transfer_before_each_step_keeps_no_stream_from_its_tokens(model, plain):
    pair, running = Pair(plain, load(model, speculative_tokens=0)), make_start(make_job(tokens(1), 30))
    starts = [make_start(make_job(tokens(32, stream), 1), stream, prefill=PREFILL) for stream in range(1, 13)]
    for start in (running, *starts):
        pair.streams.start(0, start)
    pair.step()
    for _ in starts:
        pair.deliver()
        pair.step()
    assert len(pair.results[0].token_ids) == 4 and all(pair.results[stream].ended for stream in range(1, 13))
    pair.finish()
    assert pair.results == generate(plain, running, *starts) and pair.results[4].cached_tokens == 0
