"""A small model in the real engine, with every kernel on the GPU and overlap scheduling."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from cleave.reasoning.plan import make_plan
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.inference_pb2 import LENGTH, STOP, Pooling, Reporting
from cleave.v1.job_pb2 import Job
from tests.checkpoints import tiny_checkpoint
from tests.engine.jobs import Results, generate, load, make_job, make_start, tokens

EXPECTED = json.loads((Path(__file__).parents[1] / "reference/families.json").read_text())
ROUNDING = 0.06  # of a logprob, by bfloat16 activations
END = 4


def on_gpu(folder, *, overlaps=True, **flags):
    defaults = {"max_model_len": 128, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 1 << 20}
    local = load(folder, device="gpu", **defaults | flags)
    assert local.engine.overlaps
    local.engine.overlaps = overlaps
    return local


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """For tests of which tokens come when, whatever they are: the interpreter's time goes with layers and heads."""
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("small"), **shape)


@pytest.fixture(scope="module")
def engine(small):
    return on_gpu(small)


@pytest.fixture(scope="module")
def plain(small):
    """Nothing is reused, speculated or overlapped."""
    return on_gpu(small, overlaps=False, enable_prefix_caching=False, speculative_tokens=0)


@pytest.fixture(scope="module")
def tokenizer(engine):
    return load_tokenizer(engine.engine.checkpoint)


def start(tokenizer, job, stream=0, **choice):
    made = make_start(job, stream, **choice)
    if plan := make_plan(job, tokenizer):
        made.plan.CopyFrom(plan)
    return made


def job_for(prompt, max_tokens, *, logprobs=None, sampling=None, **fields):
    job = make_job(prompt, max_tokens, sampling={"temperature": 0} | (sampling or {}), end_token_ids=[END], **fields)
    job.reporting.CopyFrom(Reporting(logprobs=logprobs))
    return job


def test_tokens_and_logprobs_agree_with_transformers(model):
    prompts, cases = EXPECTED["prompts"][:2], EXPECTED["llama"][:2]
    greedy = [make_job(prompt, 5, sampling={"temperature": 0}) for prompt in prompts]
    echoed = make_job(prompts[1] + cases[1]["tokens"], 0, prompt_logprobs=0)

    results = generate(on_gpu(model), *(make_start(job, stream) for stream, job in enumerate([*greedy, echoed])))

    counts = [next((at for at, lead in enumerate(case["margins"][:5]) if lead < ROUNDING), 5) for case in cases]
    assert sum(counts) > 5
    for stream, (case, count) in enumerate(zip(cases, counts, strict=True)):
        assert results[stream].token_ids[:count] == case["tokens"][:count]
        logprobs = [scores.logprob for scores in results[stream].scores[:count]]
        assert logprobs == pytest.approx(case["logprobs"][:count], abs=ROUNDING)
    logprobs = [scores.logprob for scores in results[2].prompt_scores[len(prompts[1]) - 1 :]]
    assert logprobs == pytest.approx(cases[1]["logprobs"], abs=ROUNDING)


def test_a_budget_cuts_the_reasoning_at_exactly_its_limit(engine, tokenizer):
    sentence, close = "UVWXYZ", tokenizer.token_id("</think>")
    said = tokenizer.encode_continuation(sentence)
    assert len(said) == 6
    cases = [(10, "", 5, 10), (10, sentence, 5, 4), (3, sentence, 5, 0), (0, "", 5, 0), (10, "", 50, 10)]
    free = {"logit_bias": {END: -100, close: -100}}
    jobs = [
        job_for(tokens(length), 12, sampling=free, reasoning={"state": "OPEN", "limit": limit, "stop_sentence": text})
        for limit, text, length, _ in cases
    ]
    jobs += [job_for(tokens(length), 10, sampling=free) for length in (5, 50)]

    results = generate(engine, *(start(tokenizer, job, stream) for stream, job in enumerate(jobs)))

    unlimited = {5: results[5].token_ids, 50: results[6].token_ids}
    for stream, (_, text, length, count) in enumerate(cases):
        thought = [*unlimited[length][:count], *(said if text else []), close]
        assert results[stream].token_ids[: len(thought)] == thought
        assert (len(results[stream].token_ids), results[stream].finish_reason) == (12, LENGTH)


def test_the_next_step_reads_the_marker_that_replaced_an_end_token(engine, tokenizer):
    close = tokenizer.token_id("</think>")
    ending = job_for(
        tokens(5), 4, logprobs=2, sampling={"logit_bias": {END: 50}}, reasoning={"state": "OPEN", "limit": 9}
    )
    closed = job_for([*tokens(5), close], 1, logprobs=2)

    results = generate(engine, start(tokenizer, ending), start(tokenizer, closed, 1))

    assert (results[0].token_ids, results[0].finish_reason) == ([close, END], STOP)
    assert results[0].scores[1].top_logprobs == results[1].scores[0].top_logprobs


def test_a_replay_carries_on_from_any_cut(engine, tokenizer):
    """In the reasoning, in the forced sentence, before and after the marker, and in the grammar's answer."""
    sampling = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
    job = job_for(
        tokens(13),
        12,
        sampling=sampling | {"logit_bias": {END: -20, tokenizer.token_id("</think>"): -20}},
        reasoning={"state": "OPEN", "limit": 4, "stop_sentence": "XY"},
        grammar="start: /[0-9]{2}/",
    )
    whole = generate(engine, start(tokenizer, job))[0]
    assert re.fullmatch(r"XY</think>\d\d<\|im_end\|>", tokenizer.decode(whole.token_ids[2:]))

    cuts = 1, 3, 4, 5, 6
    rests = generate(engine, *(start(tokenizer, job, cut, replay=whole.token_ids[:cut]) for cut in cuts))

    for cut in cuts:
        assert (rests[cut].token_ids, rests[cut].finish_reason) == (whole.token_ids[cut:], STOP)


STARTS = [
    make_start(make_job(tokens(15), 5, sampling={"top_k": 20, "presence_penalty": 1}), 0, indices=(0, 1)),
    make_start(make_job(tokens(4), 6, prompt_logprobs=0, sampling={"temperature": 0}), 2),
    make_start(make_job(tokens(31), 4, sampling={"min_p": 0.1}), 3),
]


@pytest.fixture(scope="module")
def undisturbed(plain):
    results = generate(plain, *STARTS)
    assert [len(results[stream].token_ids) for stream in range(4)] == [5, 5, 6, 4]
    return results


def test_overlap_chunks_and_preemption_change_no_bit(small, undisturbed):
    tight = on_gpu(small, max_model_len=48, kv_cache_memory_bytes=5 * 2048, max_num_batched_tokens=16)
    assert generate(tight, *STARTS) == undisturbed
    assert tight.engine.load().preemptions > 0


def test_a_stop_token_or_a_cancel_drops_the_step_that_was_queued_after_it(engine, undisturbed):
    first, results = undisturbed[0].token_ids, Results()
    stopping = make_start(STARTS[0].job)
    stopping.job.sampling.stop_token_ids.append(first[1])
    for each in (stopping, *STARTS[1:]):
        engine.start(each, {})
    while not results[2].token_ids:
        results.take(engine.step())
    engine.cancel(2)
    while engine.busy:
        results.take(engine.step())

    assert (results[0].token_ids, results[0].finish_reason) == (first[:2], STOP)
    assert results[2].token_ids == undisturbed[2].token_ids[:1]
    assert results[3] == undisturbed[3] and engine.engine.load().blocks_held == 0


def test_speculation_takes_fewer_steps_to_the_same_tokens(engine, plain):
    sampling = {"logit_bias": {50: 100, 60: 200}, "min_tokens": 9, "stop_token_ids": [60]}
    predictable, results, steps = make_start(job_for([50] * 12, 20, logprobs=1, sampling=sampling)), Results(), 0
    engine.start(predictable, {})
    while engine.busy:
        results.take(engine.step())
        steps += 1
    assert results[0].token_ids == [50] * 9 + [60] and steps < 8
    assert results == generate(plain, predictable)


def test_embeddings_are_read_beside_a_stream(engine, plain, undisturbed):
    jobs = [Job(token_ids=tokens(length), pooling=Pooling(method=Pooling.MEAN)) for length in (70, 3)]
    engine.start(STARTS[2], {})
    embeddings = engine.embed(jobs, {})
    assert embeddings == [plain.embed([job], {})[0] for job in jobs] and np.any(embeddings[0].values)
    assert generate(engine) == {3: undisturbed[3]}
