"""Penalties, bans, endings and logprobs, with logits small enough to work out by hand."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleave.errors import CleaveError, InvalidRequest
from cleave.v1.inference_pb2 import LENGTH, STOP
from tests.engine.sampling.scripted import END

A, B, C = 20, 21, 22


@pytest.fixture(scope="module")
def processed(rig):
    return rig.with_settings(logprobs_mode="processed_logprobs")


def only(rig, values):
    logits = np.full(rig.tokenizer.vocab_size, -np.inf, np.float32)
    logits[list(values)] = list(values.values())
    return logits


def test_a_bias_is_added_to_its_logit(rig):
    assert rig.ids(rig.always({A: 3, B: 2}), logit_bias={B: 1.5}, max_tokens=1) == [B]
    assert rig.ids(rig.always({A: 3, B: 2}), logit_bias={B: 0.5}, max_tokens=1) == [A]


def test_frequency_grows_with_each_use_and_presence_does_not(rig):
    model = rig.always({A: 5, B: 3.5})
    assert rig.ids(model, frequency_penalty=1, max_tokens=5) == [A, A, B, A, B]
    assert rig.ids(model, presence_penalty=2, max_tokens=4) == [A, B, A, A]
    assert rig.ids(model, presence_penalty=2, frequency_penalty=2, prompt=[A], max_tokens=1) == [A]


@pytest.mark.parametrize(("penalty", "expected"), [(2, [2, -2, 1]), (0.5, [8, -0.5, 1])])
def test_repetition_penalizes_the_prompt_and_the_reply(processed, penalty, expected):
    state = processed.open(repetition_penalty=penalty, prompt=[A], replay=[B], reporting={"logprobs": 3})

    scores = state.sample(only(processed, {A: 4, B: -1, C: 1})).scores

    total = math.log(sum(map(math.exp, expected)))
    assert dict(zip(scores.top_ids, scores.top_logprobs, strict=True)) == pytest.approx(
        {token: logit - total for token, logit in zip((A, B, C), expected, strict=True)}, abs=1e-5
    )


def test_a_banned_run_is_never_completed(rig):
    model = rig.always({C: 3, A: 2, B: 1})
    assert rig.ids(model, banned=[{"ids": [C]}, {"ids": [A, A, A]}], max_tokens=6) == [A, A, B, A, A, B]


@pytest.mark.parametrize(
    ("fields", "ids", "reason"),
    [
        ({}, [END], STOP),
        ({"max_tokens": 1}, [END], STOP),
        ({"min_tokens": 2}, [A, A, END], STOP),
        ({"ignore_eos": True, "max_tokens": 3}, [END] * 3, LENGTH),
        ({"min_tokens": 1, "stop_token_ids": [A]}, [B, END], STOP),
        ({"ignore_eos": True, "stop_token_ids": [END]}, [END], STOP),
        ({"logit_bias": {END: -9}, "stop_token_ids": [A], "ignore_eos": True}, [A], STOP),
        ({"min_tokens": 9, "response_max_tokens": 2}, [A, A], LENGTH),
        ({"min_tokens": 3, "max_tokens": 3, "replay": [B, B]}, [A], LENGTH),
    ],
)
def test_endings(rig, fields, ids, reason):
    steps = rig.run(rig.always({END: 3, A: 2, B: 1}), **fields)
    assert ([step.token_id for step in steps], steps[-1].finish_reason) == (ids, reason)


def test_raw_logprobs_ignore_every_setting(rig):
    state = rig.open(logit_bias={B: 50}, temperature=0.5, top_k=1, reporting={"logprobs": 1})
    step = state.sample(only(rig, {A: math.log(0.75), B: math.log(0.25)}))
    assert (step.token_id, step.scores.rank, list(step.scores.top_ids)) == (B, 2, [A])
    assert step.scores.logprob == pytest.approx(math.log(0.25))


def test_processed_logprobs_come_after_temperature_and_before_top_k(processed):
    state = processed.open(temperature=0.5, top_k=1, reporting={"logprobs": 2})
    step = state.sample(only(processed, {A: math.log(0.75), B: math.log(0.25)}))
    assert list(step.scores.top_logprobs) == pytest.approx([math.log(0.9), math.log(0.1)], abs=1e-6)


def test_a_forced_token_has_its_own_logprob_raw_and_zero_processed(rig, processed):
    close = rig.token("</think>")
    fields = {"reasoning": {"state": "OPEN", "limit": 0}, "reporting": {"logprobs": 2}}
    logits = {A: math.log(0.75), close: math.log(0.25)}

    raw = rig.open(**fields).sample(only(rig, logits)).scores
    after = processed.open(**fields).sample(only(rig, logits)).scores

    assert (raw.logprob, raw.rank) == (pytest.approx(math.log(0.25)), 2)
    assert (after.logprob, after.rank, after.top_ids[0], list(after.top_logprobs)) == (0, 1, close, [0, -math.inf])


def test_choices_and_seeds_differ_and_repeat(rig):
    def sample(**fields):
        return rig.ids(rig.always({}), temperature=1, max_tokens=8, ignore_eos=True, **fields)

    assert sample(seed=1) == sample(seed=1)
    assert len({tuple(ids) for ids in (sample(seed=1), sample(seed=2), sample(seed=1, index=1))}) == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e-5},
        {"temperature": 1e300},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1, "min_p": 1},
        {"temperature": 1, "top_k": 2**31 - 1},
        {"temperature": 1, "repetition_penalty": 1e-300},
        {"temperature": 1, "repetition_penalty": 1e300},
    ],
)
def test_extreme_settings_still_give_an_allowed_token(processed, fields):
    state = processed.open(prompt=[A, B, 30], reporting={"logprobs": 1}, **fields)
    step = state.sample(only(processed, {A: 30, B: 0, C: -30}))
    assert step.token_id in (A, B, C)
    assert math.isfinite(step.scores.logprob)


def test_banning_every_token_is_the_requests_fault(rig):
    state = rig.open(banned=[{"ids": [A]}])
    with pytest.raises(InvalidRequest, match="No token can come next") as caught:
        state.sample(only(rig, {A: 1}))
    assert caught.value.param == "bad_words"


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_an_error_and_not_a_token(rig, temperature):
    with pytest.raises(CleaveError, match="NaN"):
        rig.open(temperature=temperature).sample(rig.row({A: 5, B: np.nan}))


@settings(max_examples=40, deadline=None)
@given(
    seed=st.integers(0, 2**40),
    spell=st.booleans(),
    state=st.sampled_from(["OPEN", "UNOPENED", "CLOSED"]),
    limit=st.integers(0, 12),
    grammar=st.sampled_from(["", 'start: /[a-z<]{3,9}/ "," /[0-9]{1,4}/']),
    where=st.floats(0, 1),
)
def test_a_replay_carries_on_as_the_first_attempt_did(rig, spelled, seed, spell, state, limit, grammar, where):
    on = spelled if spell else rig
    pieces = ("<", "</", "think", ">") if spell else ("<think>", "</think>")
    model = on.babbling({END: 4} | {on.token(piece): 4.5 for piece in pieces})
    fields = {
        "seed": seed,
        "temperature": 0.9,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.1,
        "max_tokens": 30,
        "response_max_tokens": 12,
        "banned": [{"ids": [on.token("a"), on.token("b")]}],
        "grammar": grammar,
        "reasoning": {"state": state, "limit": limit, "stop_sentence": "So."},
        "reporting": {"logprobs": 1},
    }
    steps = on.run(model, **fields)
    sent = [0, *(at for at, step in enumerate(steps[:-1], 1) if not step.held)]
    cut = sent[int(where * (len(sent) - 1))]

    assert on.run(model, replay=[step.token_id for step in steps[:cut]], **fields) == steps[cut:]
