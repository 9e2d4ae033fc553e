"""The reasoning comes back apart from the answer, and neither has markers."""

import pytest

from cleave.v1.inference_pb2 import LENGTH, STOP
from tests.postprocessor.replies import add_up

THINK = {"parser": "think", "state": "UNOPENED"}
OPEN = {"parser": "think", "state": "OPEN"}
ERNIE = {"parser": "ernie-x1", "state": "OPEN"}


@pytest.mark.parametrize(
    ("opening", "written", "reasoning", "text"),
    [
        (THINK, "<think>\nHm.\n</think>\n\nYes.\n", "\nHm.\n", "Yes.\n"),
        (THINK, "\n<think>Hm.</think>Yes.", "Hm.", "Yes."),
        (THINK, "\n\nNo thought: 1 < 2 <thin", "", "\n\nNo thought: 1 < 2 <thin"),
        (THINK, "<think>a</think>One.\n<think>b</think>\nTwo.", "a", "One.\n<think>b</think>\nTwo."),
        (THINK, "<think>a</think>\n<think>b</think>\nOne.", "ab", "One."),
        (THINK, "Close it with </think>.", "", "Close it with </think>."),
        ({**THINK, "state": "CLOSED"}, "<think>a</think>", "", "<think>a</think>"),
        (OPEN, "Hm.</think>\n\n    indented", "Hm.", "    indented"),
        (OPEN, "Never closed </thi", "Never closed </thi", ""),
        (OPEN, "Hm.</think>\n\n", "Hm.", ""),
        (ERNIE, "想\n</think>\n\n<response>\n你好\n\n世界\n</response>\n", "想\n", "你好\n\n世界"),
        (ERNIE, "Hm.</think>\nNo wrapper.", "Hm.", "No wrapper."),
        (ERNIE, "Hm.</think><response>\nNot closed", "Hm.", "Not closed"),
        (ERNIE, "Use <response>.</think><response>A <response> tag</response>", "Use <response>.", "A <response> tag"),
        ({**ERNIE, "state": "CLOSED"}, "<response>\nYes.\n</response>\n", "", "Yes."),
    ],
)
def test_the_split_is_the_same_however_the_text_is_tokenized(model, opening, written, reasoning, text):
    for spelling in (written, written.encode()):
        reply = model.reply(spelling, reasoning=opening)
        assert (reply.reasoning, reply.text) == (reasoning, text)


def test_markers_are_text_without_a_parser(byte_level):
    assert byte_level.reply("<think>a</think><response>").text == "<think>a</think><response>"


def test_markers_are_not_counted_as_reasoning_tokens(model):
    assert model.reply("<think>", b"abc", "</think>", "Yes.", reasoning=THINK).reasoning_tokens == 3


def test_a_reply_cut_inside_its_reasoning_has_no_answer(model):
    reply = model.reply(b"abc", ended=False, reasoning=OPEN)
    assert (reply.reasoning, reply.text, reply.reasoning_tokens, reply.finish) == ("abc", "", 3, LENGTH)


@pytest.mark.parametrize("sentence", ["", "Enough."])
def test_a_budget_that_cuts_a_character_drops_the_fragment(model, sentence):
    forced = model.encode(sentence)
    budget = {**OPEN, "limit": 3 + len(forced), "stop_sentence": sentence}
    reply = model.reply("a好".encode()[:3], *forced, "</think>", "Yes.", reasoning=budget)
    assert (reply.reasoning, reply.text, reply.reasoning_tokens) == ("a" + sentence, "Yes.", 3 + len(forced))


@pytest.mark.parametrize(
    ("reasoning", "written"),
    [(OPEN, "a\nb</think>\n\nOne\nTwo"), (ERNIE, "a\nb</think>\n\n<response>\nOne\nTwo\n</response>")],
)
def test_stops_apply_to_the_answer_alone(model, reasoning, written):
    reply = model.reply(written, reasoning=reasoning, sampling={"stop": ["\n", "think", "response"]})
    assert (reply.reasoning, reply.text, reply.finish, reply.stop_string) == ("a\nb", "One", STOP, "\n")


def test_stops_wait_for_the_response_when_the_prompt_closed_the_reasoning(model):
    closed = {**ERNIE, "state": "CLOSED"}
    assert model.reply("\n<response>\nOne\nTwo", reasoning=closed, sampling={"stop": ["\n"]}).text == "One"


def test_special_tokens_are_skipped_in_the_reasoning_too(model):
    reply = model.reply("a<s>b</think>c<s>d", reasoning=OPEN)
    assert (reply.reasoning, reply.text) == ("ab", "cd")


def test_the_answer_after_reasoning_loses_the_tokenizers_leading_space(spaced):
    assert spaced.reply("Hm.</think> Hello", reasoning=OPEN).text == "Hello"


@pytest.mark.parametrize("ending", ["", "</response>", "\n</response>\n"])
def test_a_format_may_quote_ernies_closing_marker(model, ending):
    answer = '{"a": "x</response> <b>", "b": "</response>"}'
    written = f"Hm.</think>\n<response>\n{answer}{ending}"
    for spelling in (written, written.encode()):
        assert model.reply(spelling, reasoning=ERNIE, grammar="any").text == answer


@pytest.mark.parametrize("cuts", [None, []])
@pytest.mark.parametrize(
    ("limit", "written", "kept", "text"),
    [
        (0, b"a", b"", ""),
        (0, b"<tha", b"", ""),
        (2, b"<thin ", b"<t", "<t"),
        (2, b"ab", b"ab", "ab"),
        (0, b"<think>a</think>", b"<think>a</think>", ""),
        (2, b"<think>a</think>bc", b"<think>a</think>bc", "bc"),
    ],
)
def test_tokens_past_the_answers_limit_are_kept_only_if_they_open_reasoning(model, cuts, limit, written, kept, text):
    token_ids = model.encode(written)
    for replayed in range(min(limit + 1, len(written))):
        deltas = model.deltas(token_ids, cuts=cuts, replayed=replayed, reasoning=THINK, response_max_tokens=limit)
        reply = add_up(deltas)
        assert (token_ids[:replayed] + reply.token_ids, reply.finish) == (model.encode(kept), LENGTH)
        if not replayed:
            assert (reply.text, sum(delta.HasField("prompt") for delta in deltas)) == (text, 1)
