"""Stop strings end the answer, and no part of one is streamed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleave.postprocessor.stops import StopMatcher, Stops
from cleave.v1.inference_pb2 import LENGTH, STOP
from tests.postprocessor.replies import add_up


@settings(max_examples=500)
@given(
    pieces=st.lists(st.text("ab好", max_size=4), max_size=10),
    stops=st.lists(st.text("ab好", min_size=1, max_size=6), max_size=5),
    include=st.booleans(),
)
def test_the_matcher_agrees_with_a_search_from_every_position(pieces, stops, include):
    matcher, seen, sent = StopMatcher(Stops(stops), include=include), "", ""
    for piece in pieces:
        seen += piece
        sent += matcher.add(piece)
        if matches := [(seen.index(stop) + len(stop), seen.index(stop)) for stop in stops if stop in seen]:
            end, start = min(matches)
            assert (sent, matcher.found) == (seen[: end if include else start], seen[start:end])
            return
        undecided = min(at for at in range(len(seen) + 1) if any(stop.startswith(seen[at:]) for stop in ["", *stops]))
        assert (sent, matcher.found) == (seen[:undecided], "")
    assert sent + matcher.flush() == seen


def test_held_text_is_released_when_it_turns_out_not_to_match(model):
    deltas = model.deltas(model.encode(b"xENxEN"), sampling={"stop": ["END"]})
    assert [delta.text for delta in deltas] == ["x", "", "", "ENx", "", "EN"]
    assert deltas[-1].finish_reason == LENGTH


def test_a_stop_may_begin_and_end_inside_tokens(byte_level):
    token_ids = byte_level.encode(" the", " dog")
    assert len(token_ids) == 2
    reply = byte_level.reply(*token_ids, "!", sampling={"stop": ["he do"]})
    assert (reply.text, reply.stop_string, reply.finish, reply.token_ids) == (" t", "he do", STOP, token_ids)


def test_ids_end_at_the_stop_though_decode_ran_on(model):
    reply = add_up(model.deltas(model.encode(b"ab.cd"), cuts=[], sampling={"stop": ["."]}))
    assert (reply.text, reply.token_ids, reply.finish) == ("ab", model.encode(b"ab."), STOP)


def test_a_stop_on_the_last_allowed_token_is_a_stop(model):
    assert model.reply("ab.", ended=False, sampling={"stop": ["."]}).finish == STOP


def test_the_stop_is_included_on_request(model):
    included = {"include_stop_str_in_output": True}
    assert model.reply("a\n\nb", sampling={"stop": ["\n"]}, reporting=included).text == "a\n"
    assert model.reply("a\n\nb", sampling={"stop": ["\n"]}, reporting=included, reasoning={}).text == "a\n"


def test_stops_wait_for_min_tokens(model):
    texts = [model.reply(b"a.b.c.", sampling={"stop": ["."], "min_tokens": least}).text for least in range(5)]
    assert texts == ["a", "a", "a.b", "a.b", "a.b.c"]


def test_long_stops_that_nearly_match_are_followed_without_recursion():
    matcher = StopMatcher(Stops("a" * 20_000 + ending for ending in "bcd"), include=False)
    sent = "".join(matcher.add(char) for char in "a" * 50_000 + "c")
    assert (len(sent), matcher.found[-2:]) == (30_000, "ac")


@pytest.mark.parametrize("job", [{}, {"reasoning": {}}, {"tool_use": {"names": ["f"]}}])
@pytest.mark.parametrize("stop", ["<s>", "b<s>", "<s>c", "<s></s>"])
def test_a_stop_may_hold_special_tokens_though_they_are_skipped(model, stop, job):
    start = model.encode("a<s>a")[: 2 * (stop != "<s>")] + model.encode("x")
    text = "a" * (stop != "<s>") + "x"
    for include in (False, True):
        fields = {"sampling": {"stop": [stop]}, "reporting": {"include_stop_str_in_output": include}, **job}
        reply = model.reply(*start, stop, "more", **fields)
        assert (reply.text, reply.stop_string) == (text + stop * include, stop)
        assert reply.token_ids == model.encode(*start, stop)


def test_a_special_token_of_a_stop_stays_out_of_a_call(model):
    call = '<tool_call>{"name": "f", "arguments": {"a": "b<s>"}}</tool_call>'
    reply = model.reply(call, sampling={"stop": ["<s>"]}, tool_use={"names": ["f"]})
    assert reply.calls == [["f", '{"a": "b"}']]
