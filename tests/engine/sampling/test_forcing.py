"""The rules of a reasoning budget, against models that say exactly what the test needs."""

import pytest

from cleave.v1.inference_pb2 import LENGTH, STOP
from tests.engine.sampling.scripted import END

OPEN = {"state": "OPEN"}


def test_a_reasoning_closed_in_time_is_left_alone(rig):
    model = rig.saying("a", "b", "</think>", "c", "d", "e", "f")
    assert rig.text(model, reasoning=OPEN | {"limit": 5, "stop_sentence": "X"}) == "ab</think>cdef<|im_end|>"


def test_once_the_answer_has_begun_a_marker_opens_nothing(rig):
    model = rig.saying("a", "<think>", "d", "e", "f", "g")
    assert rig.text(model, reasoning={"limit": 2}) == "a<think>defg<|im_end|>"


def test_the_limit_covers_every_reasoning_before_the_answer(rig):
    model = rig.saying("a", "</think>", "<think>", "b", "c", "c", "c", "d")
    text = rig.text(model, reasoning=OPEN | {"limit": 4, "stop_sentence": "XY"})
    assert text == "a</think><think>bXY</think>d<|im_end|>"


def test_repeating_the_opening_marker_does_not_get_around_the_limit(rig):
    model = rig.always({rig.token("<think>"): 9, rig.token("</think>"): 8, rig.token("a"): 7})
    assert rig.text(model, reasoning={"limit": 2}, max_tokens=6) == "<think>" * 3 + "</think>a<think>"


def test_once_the_budget_is_spent_a_marker_cannot_be_spelled_either(spelled):
    script = spelled.saying("a", "</", "think", ">", "\n", "<", "think", ">")
    text = spelled.text(lambda ids: script(ids) + spelled.row({spelled.token("b"): 1}), reasoning=OPEN | {"limit": 1})
    assert text == "a</think>\n<b><|im_end|>"


def test_empty_reasoning_cannot_repeat_under_a_limit(rig):
    script = rig.saying(*["<think>", "</think>"] * 2)
    text = rig.text(lambda ids: script(ids) + rig.row({rig.token("a"): 1}), reasoning={"limit": 9})
    assert text == "<think></think>a</think><|im_end|>"


def test_an_end_token_in_a_reasoning_closes_it_only_under_a_limit(either):
    model = either.saying("a")
    assert either.text(model, reasoning=OPEN | {"limit": 9, "stop_sentence": "X"}) == "a</think><|im_end|>"
    assert either.text(model, reasoning=OPEN) == "a<|im_end|>"


def test_a_marker_that_stands_for_an_end_token_is_sent_whole(spelled):
    steps = spelled.run(spelled.saying("a"), reasoning=OPEN | {"limit": 9})
    assert [step.held for step in steps] == [False, True, True, False, False]
    cut_short = spelled.run(spelled.saying("a"), reasoning=OPEN | {"limit": 9}, max_tokens=2)
    assert (cut_short[-1].held, cut_short[-1].finish_reason) == (False, LENGTH)


def test_forcing_beats_bans_biases_grammars_and_stop_tokens(rig):
    x, close = rig.token("X"), rig.token("</think>")
    steps = rig.run(
        rig.always({}),
        reasoning=OPEN | {"limit": 0, "stop_sentence": "X"},
        logit_bias={x: -100, close: -100},
        banned=[{"ids": [x]}, {"ids": [close]}],
        stop_token_ids=[x],
        grammar='start: "a"',
    )
    assert [step.token_id for step in steps] == [x, close, rig.token("a"), END]


def test_a_sentence_stays_text(rig):
    ids = rig.ids(rig.saying(), reasoning=OPEN | {"limit": 0, "stop_sentence": "<|im_end|>"})
    assert rig.tokenizer.decode(ids) == "<|im_end|></think><|im_end|>"
    assert ids.count(END) == 1


def test_a_sentence_that_closes_the_reasoning_itself_is_not_closed_twice(either):
    thought = OPEN | {"limit": 0, "stop_sentence": "So.</think>"}
    assert either.text(either.saying(), reasoning=thought) == "So.</think><|im_end|>"


@pytest.mark.parametrize("begun", [["<"], ["</"], ["<", "/", "t", "h"], ["</", "think"]])
def test_a_cut_inside_a_marker_forces_its_rest_and_no_sentence(spelled, begun):
    thought = OPEN | {"limit": len(begun) + 3, "stop_sentence": "XY"}
    assert spelled.text(spelled.saying("a", *begun), reasoning=thought) == "a</think><|im_end|>"


def test_what_only_looked_like_a_marker_counts_as_reasoning(spelled):
    model = spelled.saying("</", "b", ">", "c", "d")
    assert spelled.text(model, reasoning=OPEN | {"limit": 4}) == "</b>c</think><|im_end|>"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (["a", "b", "c"], "a"),
        (["<", "think", ">", "a", "b", "</", "think", ">", "c", "d"], "<think>ab</think>c"),
    ],
)
def test_response_max_tokens_counts_only_the_answer(spelled, script, expected):
    steps = spelled.run(spelled.saying(*script), reasoning={}, response_max_tokens=1)
    assert spelled.tokenizer.decode([step.token_id for step in steps]) == expected
    assert steps[-1].finish_reason == LENGTH


def test_a_stop_token_may_be_the_closing_marker(rig):
    close = rig.token("</think>")
    steps = rig.run(rig.saying("a", "b"), reasoning=OPEN | {"limit": 1}, stop_token_ids=[close])
    assert (len(steps), steps[-1].token_id, steps[-1].finish_reason) == (2, close, STOP)
