"""Grammars hold the answer, and the answer alone."""

import json
import re

import pytest
from llguidance import LLMatcher

from cleave.errors import InvalidRequest
from cleave.v1.inference_pb2 import STOP
from tests.engine.sampling.scripted import END

DIGITS = "start: /[0-9]{2}/"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "北京"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("seed", range(5))
def test_a_babbling_model_is_held_to_a_schema(rig, seed):
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA, defaults={"whitespace_flexible": False})
    *ids, last = rig.ids(rig.babbling(), grammar=grammar, temperature=1, seed=seed)

    answer = json.loads(rig.tokenizer.decode(ids))
    assert (last, list(answer)) == (END, ["city", "days"])
    assert answer["city"] in ("Paris", "北京")
    assert 1 <= answer["days"] <= 9


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 20}])
def test_ending_is_put_off_until_the_grammar_runs_out(rig, fields):
    model = rig.always({END: 9, rig.token("7"): 1})
    assert rig.text(model, grammar="start: /7{1,3}/") == "7<|im_end|>"

    steps = rig.run(model, grammar="start: /7{1,3}/", **fields)
    assert ([step.token_id for step in steps], steps[-1].finish_reason) == ([rig.token("7")] * 3 + [END], STOP)


def test_an_open_reasoning_is_free_and_the_answer_is_not(either):
    text = either.text(either.saying(*"abcdefghij"), grammar=DIGITS, reasoning={"state": "OPEN", "limit": 3})
    assert re.fullmatch(r"abc</think>\d\d<\|im_end\|>", text)


def test_a_reasoning_cannot_end_the_reply_before_its_answer(either):
    text = either.text(either.saying("a"), grammar=DIGITS, reasoning={"state": "OPEN"})
    assert re.fullmatch(r"a</think>\d\d<\|im_end\|>", text)


def test_a_model_may_open_its_reasoning_first_or_not_at_all(rig):
    thinking = rig.text(rig.saying("<think>", "a", "</think>", "<think>"), grammar=DIGITS, reasoning={})
    assert re.fullmatch(r"<think>a</think>\d\d<\|im_end\|>", thinking)
    late = rig.text(rig.saying("1", "<think>", "<think>"), grammar=DIGITS, reasoning={})
    assert re.fullmatch(r"1\d<\|im_end\|>", late)
    closed = rig.text(rig.saying("<think>"), grammar=DIGITS, reasoning={"state": "CLOSED"})
    assert re.fullmatch(r"\d\d<\|im_end\|>", closed)


def test_a_marker_once_begun_against_the_grammar_is_finished(spelled):
    text = spelled.text(spelled.saying("<", "1", "2"), grammar=DIGITS, reasoning={"limit": 0})
    assert re.fullmatch(r"<think>\n?</think>\d\d<\|im_end\|>", text)


@pytest.mark.parametrize(
    "script", [["<", "t", ">"], ["<", "think", ">", "a", "</", "think", ">", "<", "t", ">"], ["<", "t", "h", ">"]]
)
def test_an_answer_may_begin_as_the_marker_does(spelled, script):
    text = spelled.text(spelled.saying(*script), grammar="start: /<[a-z]{1,2}>/", reasoning={})
    assert text == "".join(script) + "<|im_end|>"


def test_a_marker_inside_the_answer_is_text(rig):
    model = rig.saying("[", "<think>", "a", "b", "]")
    assert rig.text(model, grammar=r"start: /\[[^\]]*\]/", reasoning={"limit": 0}) == "[<think>ab]<|im_end|>"


def test_the_closing_token_cannot_smuggle_text_into_the_answer(spelled):
    script = spelled.saying("</", "think", ">Sure")
    text = spelled.text(
        lambda ids: script(ids) + spelled.row({spelled.token(">\n"): 1}), grammar=DIGITS, reasoning={"state": "OPEN"}
    )
    assert re.fullmatch(r"</think>\n\d\d<\|im_end\|>", text)


def test_choices_share_a_grammar_but_not_their_place_in_it(rig):
    first, second = (rig.open(grammar='start: "x" /[0-9]/ "y"', index=index) for index in range(2))
    ids = [state.sample(rig.row({rig.token("5"): 1})).token_id for state in (first, first, second, first, second)]
    assert rig.tokenizer.decode(ids) == "x5xy5"


def test_a_grammar_that_does_not_compile_fails_its_request(rig):
    with pytest.raises(InvalidRequest, match="output format"):
        rig.open(grammar="start: missing").sample(rig.row({}))


def test_bad_words_that_leave_a_grammar_no_way_on_are_named(rig):
    with pytest.raises(InvalidRequest, match="bad_words"):
        rig.ids(rig.always({}), grammar='start: "7"', banned=[{"ids": [rig.token("7")]}])
