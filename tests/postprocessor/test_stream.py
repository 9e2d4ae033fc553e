"""Fuzzes whole streams: a reply depends on its tokens alone, and no text is lost on the way."""

import random
import re

from tests.postprocessor.replies import MARKERS, add_up

FRAGMENTS = [
    *MARKERS,
    *'{}[]",:\\< \n',
    *("</", "<tool", "think>", "END", "EN", "好", "🦙", "text", "<s>", "null"),
    *('<tool_call>{"name": "f", "arguments": {', '<tool_call>{"arguments": {}, ', '"name": "f"', "}}</tool_call>"),
]
CASES = 300


def random_tokens(model, rng, fragments):
    pieces = [rng.choice(fragments) for _ in range(rng.randint(1, 20))]
    pieces = [piece.encode() if isinstance(piece, str) and rng.random() < 0.3 else piece for piece in pieces]
    return model.encode(*pieces) + [model.end] * rng.randint(0, 1)


def random_case(painter, seed):
    rng = random.Random(seed)
    token_ids = random_tokens(painter, rng, [*FRAGMENTS, b"\xe5", b"\xa5", *painter.image_ids[:2]])
    reasoning = {
        "parser": rng.choice(["think", "ernie-x1"]),
        "state": rng.choice(["UNOPENED", "OPEN", "CLOSED"]),
        "limit": rng.choice([None, 5]),
    }
    job = {
        "reasoning": rng.choice([None, reasoning, reasoning]),
        "tool_use": rng.choice([None, *({"names": ["f"], "parallel": parallel} for parallel in (True, False))]),
        "sampling": {
            "stop": rng.sample(["END", "\n\n", "<t", "好🦙"], rng.randint(0, 2)),
            "min_tokens": rng.randint(0, 5),
        },
        "reporting": {"include_stop_str_in_output": rng.random() < 0.3, "skip_special_tokens": rng.random() < 0.7},
    }
    return rng, token_ids, job


def test_deltas_add_up_to_the_whole_however_the_output_is_cut(painter):
    replies = []
    for seed in range(CASES):
        rng, token_ids, job = random_case(painter, seed)
        replies.append(whole := add_up(painter.deltas(token_ids, cuts=[], **job)))
        assert add_up(painter.deltas(token_ids, **job)) == whole, seed
        assert add_up(painter.deltas(token_ids, cuts=rng.choices(range(len(token_ids)), k=4), **job)) == whole, seed
        assert "".join(part for part in whole.parts if isinstance(part, str)) == whole.text, seed
    for feature in ("calls", "reasoning", "stop_string", "parts"):
        assert sum(bool(getattr(reply, feature)) for reply in replies) > 10


def test_a_replay_from_any_point_gives_the_same_remainder(painter):
    for seed in range(CASES // 5):
        _, token_ids, job = random_case(painter, seed)
        undisturbed = painter.deltas(token_ids, **job)
        for sent in range(1, len(undisturbed)):
            assert painter.deltas(token_ids, replayed=sent, **job) == undisturbed[sent:], (seed, sent)


def test_text_that_makes_no_call_is_untouched_by_the_call_parser(model):
    for seed in range(CASES):
        token_ids = random_tokens(model, random.Random(seed), FRAGMENTS)
        shown = {"skip_special_tokens": False}
        parsed = add_up(model.deltas(token_ids, tool_use={"names": ["another"]}, reporting=shown))
        assert parsed.text == model.tokenizer.decode([token for token in token_ids if token != model.end]), seed


def test_reasoning_and_answer_are_what_a_split_of_the_whole_text_gives(byte_level):
    for seed in range(CASES):
        token_ids = random_tokens(byte_level, random.Random(seed), [*FRAGMENTS, *MARKERS[:2] * 3])
        texts, thinking = {True: "", False: ""}, False
        written = byte_level.tokenizer.decode([token for token in token_ids if token != byte_level.end])
        for piece in re.split("(</?think>)", written):
            if piece in MARKERS[:2] and not texts[False].strip():
                thinking = piece == "<think>"
            else:
                texts[thinking] += piece
        reply = add_up(byte_level.deltas(token_ids, reasoning={}, reporting={"skip_special_tokens": False}))
        assert reply.reasoning == texts[True], seed
        assert "".join(reply.text.split()) == "".join(texts[False].split()), seed
