"""The parts of calls that are JSON: an object of arguments, a call that holds its own name, and a list of those."""

import json
from collections.abc import Sequence
from typing import Any

import orjson

from cleave.formats.base import PastCall
from cleave.formats.reader import WHITESPACE, AnswerReader, Reading, Sink
from cleave.formats.rules import ANY_TEXT, LarkRules, Signature, literal

# Small models often repeat the key that their tools were declared with.
_ARGUMENT_KEYS = ("arguments", "parameters")
_FIRST_KEYS = ("name", "type", *_ARGUMENT_KEYS)  # by which a call is known without a marker
# Models write a file's lines and tabs into a string as they are, which no JSON reader takes.
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_call(call: PastCall, key: str = "arguments") -> str:
    return dumps({"name": call.name, key: call.arguments})


def call_rule(rules: LarkRules, functions: Sequence[Signature], key: str = "arguments", more: str = "") -> str:
    heads = (literal(f'{{"name": {dumps(function.name)}, "{key}":') for function in functions)
    calls = (f'{head} " " {rules.arguments(function)}' for head, function in zip(heads, functions, strict=True))
    return rules.rule(f'({" | ".join(calls)}) {more} "}}"')


def list_rule(call: str, parallel: bool) -> str:
    return f'" "? "[" {call} ' + (f'("," " "? {call})* ' if parallel else "") + '"]"'


def no_bare_call(start: str = "") -> str:
    """For a terminal: any text that `read_call` takes for no bare call, after the pattern `start`."""
    return rf'{ANY_TEXT} & ~/\s*{start}\s*\{{\s*"({"|".join(_FIRST_KEYS)})"(?s:.*)/'


def read_arguments(reader: AnswerReader, name: str, *closers: str) -> Reading[bool]:
    """Reports a call whose name has been read, if it is one. Its arguments stream as they come, unchecked."""
    yield from reader.space()
    following = yield from reader.peek("{", *closers)
    if not following or name not in reader.names:
        return False
    reader.call(name)
    if following == "{":
        yield from _copy(reader, reader.arguments)
    else:
        reader.arguments("{}")
    return True


def read_list(reader: AnswerReader, *, bare: bool = False) -> Reading[None]:
    """Of calls. A model may leave out the brackets."""
    yield from reader.space()
    if not (yield from reader.take("[")) and bare:
        return
    while (yield from read_call(reader, bare=bare)) and not (yield from reader.skip("]", also="}")):
        if not (yield from reader.take(",")):
            return


def read_call(reader: AnswerReader, *, bare: bool = False) -> Reading[bool]:
    """Reports the call in an object with a name and arguments, if it is one. `bare`: no marker announced it."""
    name, arguments, called, strange = "", "", False, False
    yield from reader.space()
    if not (yield from reader.take("{")):
        return False
    while True:
        yield from reader.space()
        if not (yield from reader.peek('"')):
            break
        key = _parse((yield from read_value(reader)))
        yield from reader.space()
        if (bare and key not in _FIRST_KEYS) or not (yield from reader.take(":")):
            return called
        bare = False
        yield from reader.space()
        if key in _ARGUMENT_KEYS and name and not called and (yield from reader.peek("{")):
            called = yield from read_arguments(reader, name)
        elif called or key not in ("name", *_ARGUMENT_KEYS):
            yield from read_value(reader)
            strange = strange or key not in ("type", "id")
        elif key == "name":
            named = _parse((yield from read_value(reader)))
            if not isinstance(named, str) or named not in reader.names:
                return False
            name = named
        elif not (arguments := _as_object((yield from read_value(reader)))):
            return False
        if name and arguments and not called:
            called = _report(reader, name, arguments)
        yield from reader.space()
        if not (yield from reader.take(",")):
            break
    # With other keys and no arguments, those keys may be the arguments: they must not be lost.
    if (yield from reader.take("}")) and name and not called and not strange:
        return _report(reader, name, "{}")
    return called


def read_value(reader: AnswerReader) -> Reading[str]:
    if not (yield from reader.peek("{", "[", '"')):
        return (yield from reader.before(*WHITESPACE, *",:}]<"))
    pieces: list[str] = []
    yield from _copy(reader, pieces.append)
    return "".join(pieces)


def _report(reader: AnswerReader, name: str, arguments: str) -> bool:
    reader.call(name)
    reader.arguments(arguments)
    return True


def _copy(reader: AnswerReader, into: Sink) -> Reading[None]:
    """An object, an array or a string. Outside its strings JSON has no "<", so one there ends an unclosed value."""
    depth = 0
    while (sign := (yield from reader.until(*'"{}[]<', into=into))) not in ("", "<"):
        into((yield from reader.character()))
        if sign == '"':
            while (yield from reader.until('"', "\\", into=lambda text: into(text.translate(_CONTROLS)))) == "\\":
                into((yield from reader.character()))
                into((yield from reader.character()))
            into((yield from reader.character()))
        depth += (sign in "{[") - (sign in "}]")
        if not depth:
            return


def _parse(value: str) -> object:
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        return None


def _as_object(value: str) -> str:
    """The JSON object that `value` is, or holds as a string; "" if it is neither."""
    if value == "null":
        return "{}"
    parsed = _parse(value)
    if isinstance(parsed, str):
        value, parsed = parsed, _parse(parsed)
    return value if isinstance(parsed, dict) else ""
