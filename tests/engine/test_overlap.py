"""Scheduling a step before the last one has been collected changes no result, and keeps the device busy."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleave.engine.sampling.processors import LogitsProcessor
from cleave.kv.hashes import block_hashes
from cleave.v1.inference_pb2 import Pooling
from cleave.v1.job_pb2 import Job
from tests.engine.jobs import generate, make_job, make_start, tokens
from tests.engine.lagging import load_lagging
from tests.engine.pairs import REPEATING, TRAFFIC, Pair, check_undisturbed


@pytest.fixture(scope="module")
def tight(model):
    flags = {"max_model_len": 80, "kv_cache_memory_bytes": 7 * 8192, "max_num_seqs": 4, "max_num_batched_tokens": 24}
    return {caching: load_lagging(model, enable_prefix_caching=caching, **flags) for caching in (False, True)}


def test_the_device_always_has_work_and_runs_no_token_past_the_limit(model, plain):
    engine = load_lagging(model, max_num_batched_tokens=16, speculative_tokens=0)
    starts = [make_start(make_job(tokens(40, stream), 20 + stream), stream) for stream in range(3)]
    assert generate(engine, *starts) == generate(plain, *starts)
    assert engine.device.idle == 1
    assert sum(len(batch.positions) for batch in engine.device.batches) == 3 * 39 + 20 + 21 + 22


def test_generated_blocks_are_cached_under_their_real_tokens(model):
    engine = load_lagging(model)
    text = tokens(10) + generate(engine, make_start(make_job(tokens(10), 40)))[0].token_ids
    assert len(engine.engine.kv._pool.match(block_hashes(make_job(text), 16))) == 3


def test_prompts_that_arrive_together_still_share_their_prefix(model, plain):
    engine = load_lagging(model, max_num_batched_tokens=32)
    starts = [make_start(make_job(tokens(160) + tokens(8, stream), 1), stream) for stream in range(3)]
    assert generate(engine, *starts) == generate(plain, *starts)
    assert sum(len(batch.positions) for batch in engine.device.batches) <= 160 + 3 * 8 + 2 * 32


@pytest.mark.parametrize("temperature", [0, 1])
def test_speculation_takes_fewer_steps_to_the_same_tokens(model, plain, temperature):
    start = make_start(make_job(tokens(10), 150, sampling=REPEATING | {"temperature": temperature}))
    engine = load_lagging(model)
    assert generate(engine, start) == generate(plain, start)
    assert len(engine.device.batches) < 110


def test_draft_tokens_do_not_hold_up_a_crowd(model):
    engine, job = load_lagging(model), make_job(tokens(10), 30, sampling=REPEATING | {"temperature": 0})
    generate(engine, *(make_start(job, stream) for stream in range(3)))
    assert (len(engine.device.batches), engine.device.idle) == (30, 1)


def test_embeddings_are_read_beside_a_stream(plain, tight):
    start = make_start(make_job(tokens(20), 20))
    jobs = [Job(token_ids=tokens(length), pooling=Pooling(method=Pooling.ALL)) for length in (60, 1, 30)]
    tight[True].start(start, {})
    assert tight[True].embed(jobs, {}) == plain.embed(jobs, {})
    assert generate(tight[True]) == generate(plain, start)


class Saboteur(LogitsProcessor):
    def __init__(self, args, prompt_token_ids):
        super().__init__(args, prompt_token_ids)
        self.calls = 0
        self.strike("start")

    def strike(self, where):
        self.calls += 1
        if where in self.args and self.calls >= self.args[where]:
            raise KeyError

    def apply(self, logits):
        self.strike("apply")

    def observe(self, token_id):
        self.strike("observe")


@pytest.mark.parametrize(("where", "calls", "sent"), [("start", 0, 0), ("apply", 6, 2), ("observe", 6, 2)])
def test_a_fault_at_any_stage_ends_its_own_stream_alone(model, plain, where, calls, sent):
    engine = load_lagging(model, logits_processors=(f"{__name__}:Saboteur",))
    good = make_start(make_job(tokens(20)))
    bad = make_start(make_job(tokens(20), sampling={"logits_processors_args": f'{{"{where}": {calls}}}'}), 1)
    results, expected = generate(engine, bad, good), generate(plain, good)[0]
    assert results[0] == expected
    assert (results[1].failure.kind, results[1].token_ids) == ("internal_error", expected.token_ids[:sent])


@settings(max_examples=25)
@given(events=TRAFFIC, caching=st.booleans(), local=st.sampled_from([0, 8, 80]))
def test_any_order_of_events_gives_the_undisturbed_tokens(plain, tight, events, caching, local):
    check_undisturbed(Pair(plain, tight[caching], local_prefill_tokens=local), plain, events)
