"""Logprobs, and the report on the prompt that a choice's first delta carries."""

import math

from cleave.v1.decode_pb2 import Output, Scores
from cleave.v1.inference_pb2 import LENGTH
from cleave.v1.job_pb2 import Choice, Job


def scored(model, data, *, stop=(), **reporting):
    token_ids = model.encode(data)
    scores = [
        Scores(logprob=-0.5, rank=1, top_ids=[token_id, model.end], top_logprobs=[-0.5, -math.inf])
        for token_id in token_ids
    ]
    stream = model.open(Job(sampling={"stop": stop}, reporting={"logprobs": 2, **reporting}), Choice())
    return stream.feed(Output(token_ids=token_ids, scores=scores)).logprobs


def test_logprobs_carry_each_tokens_raw_bytes(model):
    entries = scored(model, "a好".encode())
    assert [entry.token_bytes for entry in entries] == [b"a", b"\xe5", b"\xa5", b"\xbd"]
    assert [entry.token for entry in entries] == ["a", r"\xe5", r"\xa5", r"\xbd"]


def test_minus_infinity_is_minus_9999(model):
    (entry,) = scored(model, b"a")
    assert (entry.logprob, entry.rank) == (-0.5, 1)
    assert [(top.token, top.logprob, top.rank) for top in entry.top] == [("a", -0.5, 1), ("<|im_end|>", -9999, 2)]


def test_tokens_can_be_left_unspelled(model):
    (entry,) = scored(model, b"a", include_logprobs_decode_token=False)
    assert [(each.token, each.token_bytes) for each in (entry, *entry.top)] == [("", b"")] * 3
    assert [entry.token_id] == model.encode(b"a")


def test_logprobs_end_at_the_stop(model):
    assert [entry.token for entry in scored(model, b"a.bc", stop=["."])] == ["a", "."]


def test_the_first_delta_reports_the_prompt_even_with_no_token_after_it(model):
    prompt = model.encode(b"abc")
    reporting = {"echo": True, "return_token_ids": True, "prompt_logprobs": 0}
    job = Job(token_ids=prompt, prompt_text="abc", reporting=reporting)
    output = Output(finish_reason=LENGTH, prompt={"scores": [{"logprob": -1}, {"logprob": -2}]})
    delta = model.open(job, Choice()).feed(output)
    assert (delta.prompt.token_ids, delta.prompt.text, delta.finish_reason) == (prompt, "abc", LENGTH)
    entries = [(entry.token, entry.logprob if entry.HasField("logprob") else None) for entry in delta.prompt.logprobs]
    assert entries == [("a", None), ("b", -1), ("c", -2)]


def test_the_prompt_is_reported_once_and_no_more_of_it_than_was_asked_for(model):
    job = Job(token_ids=[7] * 20, prompt_text="secret")
    output = Output(token_ids=[9], prompt={"cached_tokens": 16})
    stream = model.open(job, Choice())
    assert [(field.name, value) for field, value in stream.feed(output).prompt.ListFields()] == [("cached_tokens", 16)]
    assert not stream.feed(output).HasField("prompt")
    assert not model.open(job, Choice(token_ids=[9])).feed(output).HasField("prompt")


def test_choices_are_numbered_across_prompts(model):
    (delta,) = model.deltas([9], prompt_index=2, sampling={"n": 3}, choice=1)
    assert delta.index == 7
