"""Each parser on random replies: it ends, does not mind where the steps fall, and takes linear time."""

import json
import random
from itertools import groupby

import pytest

from cleave.formats.base import PastCall
from cleave.formats.choice import CALL_FORMATS, REASONING_FORMATS, frame_of
from cleave.formats.parser import AnswerParser, Syntax
from cleave.formats.reader import Finding

TYPES = {"f": {"s": ["string"], "n": ["integer"], "o": ["object"]}}
FRAMES = {form.name: form.frame for form in REASONING_FORMATS if form.frame.markers and not form.channel}
SYNTAXES = {form.name: Syntax(frame_of(None, form), form, {"f"}, TYPES) for form in CALL_FORMATS}
SYNTAXES |= {f"in {name}": Syntax(frame, SYNTAXES["hermes"].calls, {"f"}) for name, frame in FRAMES.items()}
PIECES = [*'{}[]",:\\<> \n;', "f", "好", "null", "1", "name", "</", "```", "to=", "call:", "assistant"]


def parse(syntax, steps, cut=False):
    parser = AnswerParser(syntax)
    found = [each for step in steps for each in parser.add(step)] + parser.finish(cut=cut)
    runs = groupby((each for each in found if each != (Finding.ARGUMENTS, "")), lambda each: each[0])
    return [(finding, "".join(text for _, text in run)) for finding, run in runs]


def mangled(syntax, chance):
    call = syntax.calls.write([PastCall("f", {"s": "a\nb", "n": 1, "o": {"k": [1]}})] * chance.randint(1, 2))
    for _ in range(chance.randint(0, 4)):
        start = chance.randint(0, len(call))
        inserted = chance.choices([*PIECES, *syntax.markers], k=chance.randint(0, 3))
        call = call[:start] + "".join(inserted) + call[start + chance.choice([0, 0, 1, 5, 30, 999]) :]
    return call


@pytest.mark.parametrize("name", SYNTAXES)
def test_what_is_found_does_not_depend_on_the_steps(name):
    syntax, called = SYNTAXES[name], 0
    for seed in range(250):
        chance = random.Random(seed)
        text, cut = mangled(syntax, chance), chance.random() < 0.3
        whole, middle = parse(syntax, [text], cut), chance.randint(0, len(text))
        assert parse(syntax, text, cut) == parse(syntax, [text[:middle], text[middle:]], cut) == whole, text
        kinds = {finding for finding, _ in whole}
        called += Finding.CALL in kinds
        if kinds <= {Finding.TEXT}:
            assert "".join(piece for _, piece in whole) == text
    assert 50 < called < 250


@pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.name)
def test_any_values_are_read_back(form):
    for seed in range(100):
        chance = random.Random(seed)
        first, second = ("".join(chance.choices(PIECES, k=chance.randint(0, 6))) for _ in range(2))
        arguments = {"s": first, "n": chance.randint(-9, 9) ** 25, "o": {"k": [second, None, {"x": 0.5}]}}
        found = parse(SYNTAXES[form.name], form.write([PastCall("f", arguments)]))
        assert [json.loads(text) for finding, text in found if finding is Finding.ARGUMENTS] == [arguments]


@pytest.mark.parametrize("name", SYNTAXES)
def test_no_more_than_a_marker_is_ever_searched_twice(name):
    syntax = SYNTAXES[name]
    call = syntax.calls.write([PastCall("f", {"s": "a", "o": {}})])
    for at in range(0, len(call), 3):
        for filler in (" " * 20, "a" * 20, "<" * 20):
            parser = AnswerParser(syntax)
            for step in (call[:at], *[filler] * 6):
                parser.add(step)
            assert parser.reader.unread <= max(map(len, syntax.markers)) + 20
