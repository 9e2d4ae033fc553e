"""Hand-offs that end in any order, well or badly, on a pool that is always short of blocks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleave.engine.prompt import Prompt
from cleave.engine.sampling.sampler import Sampler
from cleave.engine.streams import Streams
from cleave.errors import PeerLost
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.prefill_pb2 import Prefilled
from tests.checkpoints import tiny_checkpoint
from tests.engine.jobs import Results, generate, load, make_job, make_start, tokens

PREFILL = Peer(id="prefill")


class Pair:
    """Two engines, with the moment and the outcome of each hand-off left to the test."""

    def __init__(self, prefill, decode, **flags):
        self.prefill, self.decode = prefill.engine, decode.engine
        settings = Settings(**flags)
        self.streams = Streams(settings, self.decode, Sampler(settings, load_tokenizer(self.decode.checkpoint)), self)
        self.fetches, self.aborted, self.results = [], set(), Results()

    def begin(self, fetch):
        self.fetches.append(fetch)

    def abort(self, fetch):
        self.aborted.add(fetch)

    def deliver(self, index=0):
        fetch = self.fetches.pop(index)
        request = fetch.request
        prompt = Prompt(request.job, [*request.job.token_ids, *request.generated], lambda _: None, scored=request.score)
        self.prefill.add(prompt)
        while self.prefill.step():
            pass
        self.decode.memory.own[fetch.blocks] = self.prefill.memory.own[prompt.blocks[request.first_block :].tolist()]
        self.prefill.remove(prompt)
        self.streams.end_fetch(fetch, Prefilled(computed_tokens=prompt.work, scores=prompt.scores))

    def fail(self, index=0):
        fetch = self.fetches.pop(index)
        self.decode.memory.own[fetch.blocks] = 0x3F
        self.streams.end_fetch(fetch, PeerLost("lost", member="prefill"))

    def step(self):
        moved = self.decode.step()
        self.results.take(self.streams.take_outputs().get(0, []))
        return moved

    def run(self):
        """Until nothing moves without a hand-off."""
        while self.step():
            pass

    def finish(self):
        self.run()
        while self.fetches:
            self.deliver()
            self.run()
        assert len(self.streams) == 0 and self.decode.load().blocks_held == 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def plain(model):
    return load(model, enable_prefix_caching=False, speculative_tokens=0)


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
    assert [(fetch.request.first_block, len(fetch.blocks)) for fetch in pair.fetches] == [(4, 2)]
    pair.finish()
    assert [pair.results[stream].cached_tokens for stream in range(3)] == [0, 32, 32]


@pytest.mark.parametrize(("length", "fetches"), [(1, 0), (21, 0), (22, 1)])
def test_a_short_remainder_is_computed_here(plain, length, fetches):
    pair = Pair(plain, load(plain.engine.checkpoint.folder), local_prefill_tokens=20)
    pair.streams.start(0, make_start(make_job(tokens(length)), prefill=PREFILL), {})
    pair.run()
    assert len(pair.fetches) == fetches


def test_a_cancelled_hand_off_keeps_its_blocks_until_it_has_stopped_and_caches_nothing(model, plain):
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
    assert list(pair.fetches[0].request.generated) == pair.results[1].token_ids
    pair.fail()
    pair.finish()
    assert pair.results == generate(plain, *starts)


starts = st.tuples(st.integers(0, 1), st.integers(1, 50), st.integers(0, 30), st.integers(1, 4), st.integers(-1, 0))
events = starts | st.sampled_from(["deliver", "deliver", "fail", "cancel"]) | st.integers(1, 25)


@settings(max_examples=30)
@given(events=st.lists(events, min_size=8, max_size=25), caching=st.booleans(), local=st.sampled_from([0, 8]))
def test_any_order_of_events_gives_the_undisturbed_tokens(plain, tight, events, caching, local):
    pair, expected, cancelled = Pair(plain, tight[caching], local_prefill_tokens=local), {}, set()
    for event in events:
        if isinstance(event, tuple):
            topic, length, max_tokens, n, priority = event
            scored = 1 if length % 3 == 0 else None
            job = make_job(tokens(50, topic)[:length], max_tokens, prompt_logprobs=scored, priority=priority)
            start = make_start(job, len(expected), indices=range(n), prefill=PREFILL)
            expected |= generate(plain, start)
            pair.streams.start(0, start, {})
        elif isinstance(event, int):
            for _ in range(event):
                pair.step()
        elif event == "cancel":
            cancelled.add(len(expected) // 2)
            pair.streams.cancel(0, len(expected) // 2)
        elif pair.fetches:
            (pair.deliver if event == "deliver" else pair.fail)(len(pair.fetches) // 2)
    pair.finish()
    for stream, undisturbed in expected.items():
        result = pair.results[stream]
        assert result.scores == undisturbed.scores[: len(result.scores)]
        assert result == undisturbed or stream in cancelled or result.failure.member == "prefill"
