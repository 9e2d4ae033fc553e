"""A request's tokens and logprobs depend on the request alone."""

import json
from pathlib import Path

import pytest

from cleave.engine.sampling.processors import LogitsProcessor
from cleave.kv.hashes import block_hashes
from cleave.v1.inference_pb2 import LENGTH, STOP
from cleave.v1.job_pb2 import Media
from tests.engine.jobs import Results, generate, load, make_job, make_start, tokens

JOBS = [
    make_job(tokens(length), 40, prompt_logprobs=scored, sampling={"temperature": temperature, "seed": length})
    for length, temperature, scored in [(1, 1, 1), (16, 0, None), (17, 1, None), (33, 0.7, 2), (80, 1, None)]
]
STARTS = [make_start(job, stream) for stream, job in enumerate(JOBS)]


@pytest.fixture(scope="module")
def alone(plain):
    results = {stream: generate(plain, start)[stream] for stream, start in enumerate(STARTS)}
    assert all(len(result.token_ids) == len(result.scores) == 40 for result in results.values())
    return results


@pytest.mark.parametrize("chunk", [1, 7, 16, 256])
def test_a_batch_at_any_chunk_size_equals_each_alone(model, alone, chunk):
    assert generate(load(model, max_num_batched_tokens=chunk), *STARTS) == alone


def test_a_cache_hit_changes_only_cached_tokens_and_prompt_logprobs_bypass_it(model, alone):
    engine = load(model)
    cold, warm = generate(engine, *STARTS), generate(engine, *STARTS)
    assert cold == warm == alone
    assert [cold[stream].cached_tokens for stream in range(5)] == [0] * 5
    assert [warm[stream].cached_tokens for stream in range(5)] == [0, 0, 16, 0, 64]
    assert [len(warm[stream].prompt_scores) for stream in range(5)] == [0, 0, 0, 32, 0]


def test_a_next_turn_reuses_generated_blocks_but_not_under_another_salt(model, plain):
    engine = load(model)
    turn = [*JOBS[2].token_ids, *generate(engine, STARTS[2])[2].token_ids, 30]
    results = generate(engine, make_start(make_job(turn)), make_start(make_job(turn, cache_salt="theirs"), 1))
    assert results[0] == results[1] == generate(plain, make_start(make_job(turn)))[0]
    assert (results[0].cached_tokens, results[1].cached_tokens) == (48, 0)


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_changes_nothing(model, alone, caching):
    engine = load(model, max_model_len=128, kv_cache_memory_bytes=10 * 8192, enable_prefix_caching=caching)
    assert generate(engine, *STARTS) == alone
    assert engine.engine.load().preemptions > 0


def test_a_replay_carries_on_and_repeats_nothing(plain, alone):
    rest = generate(plain, make_start(JOBS[3], replay=alone[3].token_ids[:25]))[0]
    assert (rest.token_ids, rest.scores) == (alone[3].token_ids[25:], alone[3].scores[25:])
    assert (rest.finish_reason, rest.cached_tokens, rest.prompt_scores) == (LENGTH, None, [])


def test_generated_kv_equals_the_kv_of_a_prompt(model):
    generating, reading = load(model), load(model)
    text = tokens(17) + generate(generating, make_start(make_job(tokens(17), 80)))[0].token_ids
    generate(reading, make_start(make_job(text, 1)))
    kv = [
        local.engine.memory.own[local.engine.kv._pool.match(block_hashes(make_job(text), 16))]
        for local in (generating, reading)
    ]
    assert len(kv[0]) == 6 and kv[0].any() and kv[0].tobytes() == kv[1].tobytes()


@pytest.mark.parametrize("length", [1, 33, 40])
def test_more_choices_than_slots_share_one_prompt(model, plain, monkeypatch, length):
    engine = load(model, max_num_seqs=2, enable_prefix_caching=False, speculative_tokens=0)
    job, rows = make_job(tokens(length), 6, prompt_logprobs=1), count_rows(engine, monkeypatch)
    results = generate(engine, make_start(job, indices=range(5)))
    assert sum(rows) == length - 1 + 5 * 6
    assert results == {index: generate(plain, make_start(job, indices=[index]))[0] for index in range(5)}
    assert len({tuple(result.token_ids) for result in results.values()}) == 5


def test_choices_of_a_prompt_that_fills_the_pool_take_turns(model):
    engine = load(model, max_model_len=64, kv_cache_memory_bytes=4 * 8192, enable_prefix_caching=False)
    results = generate(engine, make_start(make_job(tokens(60), 4), indices=range(3)))
    assert [len(result.token_ids) for result in results.values()] == [4, 4, 4]


@pytest.mark.parametrize(("length", "scored", "scores"), [(1, 1, 0), (70, 1, 69), (70, None, 0)])
def test_max_tokens_zero_gives_only_the_prompts_report(plain, length, scored, scores):
    results = generate(plain, make_start(make_job(tokens(length), 0, prompt_logprobs=scored), indices=(0, 1)))
    for result in (results[0], results[1]):
        assert (result.token_ids, result.finish_reason, result.cached_tokens) == ([], LENGTH, 0)
    assert [len(results[index].prompt_scores) for index in (0, 1)] == [scores, 0]


def test_tokens_and_prompt_logprobs_agree_with_transformers(smol):
    cases = json.loads((Path(__file__).parents[1] / "reference/smollm2.json").read_text())["cases"]
    case = min((case for case in cases if len(case["prompt"]) > 1), key=lambda case: len(case["prompt"]))
    count = next((at for at, margin in enumerate(case["margins"]) if margin < 0.1), len(case["tokens"]))
    greedy = make_job(case["prompt"], count, sampling={"temperature": 0})
    echoed = make_job(case["prompt"] + case["tokens"], 0, prompt_logprobs=0)
    results = generate(load(smol, max_model_len=512), make_start(greedy), make_start(echoed, 1))
    assert count > 3 and results[0].token_ids == case["tokens"][:count]
    logprobs = [scores.logprob for scores in results[1].prompt_scores[len(case["prompt"]) - 1 :]]
    assert logprobs == pytest.approx(case["logprobs"], abs=0.05)


@pytest.mark.parametrize("temperature", [0, 1])
def test_speculation_takes_fewer_steps_to_the_same_tokens(model, plain, monkeypatch, temperature):
    # Mostly one token, so that draft tokens are proposed, and under sampling now and then wrong.
    sampling = {"temperature": temperature, "logit_bias": {50: 30, 60: 27}}
    start = make_start(make_job(tokens(10), 150, sampling=sampling))
    engine = load(model)
    rows = count_rows(engine, monkeypatch)
    assert generate(engine, start) == generate(plain, start)
    assert len(rows) < 110 and (temperature == 0 or sum(rows) > 9 + 150)


def test_draft_tokens_stop_at_a_stop_token(model):
    sampling = {"temperature": 0, "logit_bias": {50: 100}, "stop_token_ids": [60], "min_tokens": 20}
    sampling["logit_bias"][60] = 200
    result = generate(load(model), make_start(make_job(tokens(10), 100, sampling=sampling)))[0]
    assert (result.token_ids, result.finish_reason) == ([50] * 20 + [60], STOP)


class Saboteur(LogitsProcessor):
    def apply(self, logits):
        if self.args:
            raise KeyError


def test_an_exception_fails_its_own_request_alone(model, alone):
    engine = load(model, logits_processors=(f"{__name__}:Saboteur",))
    bad = make_job(tokens(20), sampling={"logits_processors_args": '{"fail": 1}'})
    results = generate(engine, make_start(bad, 9), *STARTS)
    assert results.pop(9).failure.kind == "internal_error" and results == alone


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        (make_job([]), "invalid_request"),
        (make_job([1, 512]), "invalid_request"),
        (make_job([-1]), "invalid_request"),
        (make_job(tokens(2041)), "context_length_exceeded"),
        (make_job(tokens(9), rotary_positions=[0, 1]), "invalid_request"),
        (make_job(tokens(9), media=[Media(digest=b"x", rows=[3, 9])]), "invalid_request"),
        (make_job(tokens(9), media=[Media(digest=b"x", rows=[7, 8])]), "invalid_request"),
    ],
)
def test_a_job_that_does_not_fit_the_model_never_reaches_a_kernel(plain, job, kind):
    assert [result.failure.kind for result in generate(plain, make_start(job, indices=(0, 1))).values()] == [kind] * 2


@pytest.mark.parametrize("steps", range(6))
def test_cancelling_at_any_step_frees_every_block_and_spares_the_other_choices(model, plain, steps):
    engine, results = load(model, max_num_batched_tokens=16, max_num_seqs=2), Results()
    job = make_job(tokens(40), 10)
    engine.start(make_start(job, indices=range(3)), {})
    engine.start(make_start(make_job(tokens(50)), 3), {})
    for _ in range(steps):
        results.take(engine.step())
    for stream in (0, 1, 3, 3):
        engine.cancel(stream)
    assert generate(engine) == {2: generate(plain, make_start(job, indices=[2]))[0]}


def count_rows(local, monkeypatch):
    """Fills with the rows of each step."""
    rows, scheduler = [], local.engine.scheduler
    schedule = scheduler.schedule

    def counting():
        chunks = schedule()
        rows.append(sum(len(chunk.token_ids) for chunk in chunks))
        return chunks

    monkeypatch.setattr(scheduler, "schedule", counting)
    return rows
