"""Walks a schema's grammar byte by byte, and has the `jsonschema` package judge where it ends."""

import json
import random

import jsonschema
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "uuid"])
BYTES = LLTokenizer("byte")
WEIGHTS = dict.fromkeys(range(33, 127), 1) | dict.fromkeys(b"abtfn012[{,@.", 8) | dict.fromkeys(b'"]}', 40)
WEIGHTS |= {ord("\\"): 0.001, ord(" "): 0.001}


def start(schema):
    grammar = json.dumps({"grammars": [{"json_schema": schema | {"x-guidance": {"whitespace_flexible": False}}}]})
    matcher = LLMatcher(BYTES, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    assert not matcher.is_error(), (matcher.get_error(), schema)
    return matcher


def takes(schema, value):
    matcher, text = start(schema), list(json.dumps(value, separators=(",", ":")).encode())
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


def samples(schema, count=20):
    """Values that the grammar admits. It must never come to a dead end."""
    first, chance = start(schema), random.Random(0)
    for _ in range(count):
        matcher, text = first.deep_copy(), bytearray()
        while len(text) < 300:
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            assert not matcher.is_error(), (matcher.get_error(), text, schema)
            options = [byte for byte in WEIGHTS if mask >> byte & 1] or [b for b in range(255) if mask >> b & 1]
            if matcher.is_accepting() and (not options or chance.random() < 0.5):
                yield json.loads(text)
                break
            text += bytes(chance.choices(options, [WEIGHTS.get(byte, 1) for byte in options]))
            matcher.consume_token(text[-1])


def validator(schema):
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema, format_checker=FORMATS)
