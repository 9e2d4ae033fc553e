"""Splitting a reply into reasoning, answer and markers, however its bytes fall into tokens."""

import re
from itertools import groupby, pairwise

from hypothesis import given
from hypothesis import strategies as st

from cleave.reasoning.tracker import Kind, Piece, ReasoningTracker
from cleave.v1.plan_pb2 import Plan


def tracker_over(tokens, **fields):
    plan = Plan(open_marker=b"<think>", close_marker=b"</think>", closings=[{"ids": [99]}] * 8, **fields)
    return ReasoningTracker(plan, tokens)


def follow(tokens, **fields):
    tracker = tracker_over(tokens, **fields)
    pieces = [piece for token_id in range(len(tokens)) for piece in tracker.feed(token_id)] + tracker.flush()
    runs = groupby(pieces, lambda piece: piece.kind)
    return tracker, [(kind, b"".join(piece.data for piece in run)) for kind, run in runs]


@given(
    st.lists(st.sampled_from([b"<think>", b"</think>", b"<", b"</", b"think", b">", b"a", b"\n"]), max_size=14),
    st.sets(st.integers(0, 60)),
    st.sampled_from(["OPEN", "UNOPENED", "CLOSED"]),
)
def test_the_split_does_not_depend_on_the_tokens(parts, cuts, state):
    text = b"".join(parts)
    thinking, expected = state == "OPEN", dict.fromkeys(Kind, b"")
    for part in re.split(b"(</?think>)", text):
        if part in (b"<think>", b"</think>") and state != "CLOSED" and not expected[Kind.ANSWER].strip():
            thinking = part == b"<think>"
            expected[Kind.MARKER] += part
        else:
            expected[Kind.REASONING if thinking else Kind.ANSWER] += part

    tracker, runs = follow([text[a:b] for a, b in pairwise(sorted({0, *cuts, len(text)}))], state=state)

    assert b"".join(data for _, data in runs) == text
    assert {kind: b"".join(data for of, data in runs if of is kind) for kind in Kind} == expected
    assert tracker.thinking == thinking


def test_marker_tokens_count_only_until_the_marker_is_complete():
    tracker = tracker_over([b"<", b"think", b">\n", b"a", b"</", b"think", b">\n", b"b"])
    counts = []
    for token_id in range(8):
        tracker.feed(token_id)
        counts.append((tracker.thinking_tokens, tracker.answer_tokens))
    assert counts == [(0, 1), (0, 2), (0, 0), (1, 0), (2, 0), (3, 0), (1, 0), (1, 1)]


def test_a_token_that_holds_some_reasoning_is_a_thinking_token():
    tracker, runs = follow([b"a", b".</", b"think>"], state="OPEN")
    assert (tracker.thinking_tokens, runs) == (2, [(Kind.REASONING, b"a."), (Kind.MARKER, b"</think>")])


def test_a_cut_is_reported_so_that_half_a_character_can_be_dropped():
    tracker = tracker_over([b"\xe4\xbd"], state="OPEN", free_tokens=1, sentence=[7])
    assert tracker.feed(0) == [Piece(Kind.REASONING, b"\xe4\xbd"), Piece(Kind.MARKER, b"")]
    assert tracker.forced == 7


def test_half_a_marker_at_the_end_is_reasoning_unless_it_was_forced():
    free, runs = follow([b"a", b"</"], state="OPEN")
    assert (free.thinking_tokens, runs) == (2, [(Kind.REASONING, b"a</")])
    forced, runs = follow([b"a", b"</"], state="OPEN", free_tokens=1)
    assert (forced.thinking_tokens, runs) == (1, [(Kind.REASONING, b"a"), (Kind.MARKER, b"")])


def test_a_mute_token_gives_no_text_but_releases_what_was_held():
    tracker = tracker_over([b"a<", b"<|end|>", b"</think>"], state="OPEN")
    assert tracker.feed(0) == [Piece(Kind.REASONING, b"a")]
    assert tracker.feed(1, mute=True) == [Piece(Kind.REASONING, b"<")]
    assert tracker.feed(2, mute=True) == [Piece(Kind.MARKER, b"</think>")]


def test_under_a_grammar_reasoning_can_only_come_first():
    _, runs = follow([b"<think>", b"a</think>", b'"<think>', b'</think>"'], constrained=True)
    assert runs[-2:] == [(Kind.MARKER, b"</think>"), (Kind.ANSWER, b'"<think></think>"')]
    assert follow([b" ", b"<think>"], constrained=True)[1] == [(Kind.ANSWER, b" <think>")]
