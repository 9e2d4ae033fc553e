"""Reads the JSON of one tool call as it is generated, each character once."""

from collections.abc import Container, Generator
from typing import TypeVar

import orjson

from cleave.text.forms import ARGUMENTS_KEY, NAME_KEY

WHITESPACE = " \t\r\n"
# Small models often repeat the key that their tools were declared with.
_ARGUMENT_KEYS = (ARGUMENTS_KEY, "parameters")
_ENDS_A_WORD = WHITESPACE + ",:}]<"

T = TypeVar("T")
# A step of the parser: it is sent characters one by one.
Reading = Generator[None, str, T]


class CallReader:
    """`name` is set once this is known to be a call to one of `names`. Until then, it may turn out to be text.

    Arguments that follow the name are passed on unchecked, since they are streamed before they are whole.
    """

    def __init__(self, names: Container[str]) -> None:
        self.name = ""
        self._names = names
        self._text: list[str] = []
        self._arguments: list[str] = []
        self._reading = self._read_call()
        next(self._reading)

    def add(self, text: str) -> str | None:
        """None while the call goes on; else the part of `text` that comes after it."""
        rest = None
        for at, char in enumerate(text):
            try:
                self._reading.send(char)
            except StopIteration as end:
                used = at + 1 if end.value else at
                text, rest = text[:used], text[used:]
                break
        if not self.name:
            self._text.append(text)
        return rest

    def take_arguments(self) -> str:
        arguments = "".join(self._arguments)
        self._arguments.clear()
        return arguments

    def text(self) -> str:
        """All that was read, when it was no call."""
        return "".join(self._text)

    def _read_call(self) -> Reading[bool]:
        """True if its last character closed the object, false if that one cannot belong to it."""
        name, arguments, strange = "", "", False
        if (yield from _skip_space()) != "{":
            return False
        char = ","
        while char == ",":
            if (char := (yield from _skip_space())) != '"':
                break
            key: list[str] = []
            if (yield from _copy_value(char, key)) != ":":
                return False
            field = _parse("".join(key))
            char = yield from _skip_space()
            if field in _ARGUMENT_KEYS and char == "{" and name and not self.name:
                self.name = name
                char = yield from _copy_value(char, self._arguments)
                continue
            value: list[str] = []
            char = yield from _copy_value(char, value)
            if self.name:
                continue
            if field == NAME_KEY:
                called = _parse("".join(value))
                if not isinstance(called, str) or called not in self._names:
                    return False
                name = called
            elif field in _ARGUMENT_KEYS:
                if not (arguments := _as_object("".join(value))):
                    return False
            else:
                strange = True
            if name and arguments:
                self._accept(name, arguments)
        # With other keys and no arguments, those keys may be the arguments: they must not be lost.
        if char == "}" and name and not self.name and not strange:
            self._accept(name, "{}")
        return char == "}"

    def _accept(self, name: str, arguments: str) -> None:
        self.name = name
        self._arguments.append(arguments)


def _skip_space() -> Reading[str]:
    while (char := (yield)) in WHITESPACE:
        pass
    return char


def _copy_value(char: str, out: list[str]) -> Reading[str]:
    """Copies the value that begins with `char`, and returns the next character that is not a space.

    Outside its strings JSON has no "<", so one there ends a value that the model left unclosed.
    """
    if char not in '{["':
        while char not in _ENDS_A_WORD:
            out.append(char)
            char = yield
        return (yield from _skip_space()) if char in WHITESPACE else char
    depth = 0
    while char != "<":
        out.append(char)
        if char == '"':
            while (char := (yield)) != '"':
                out.append(char)
                if char == "\\":
                    out.append((yield))
            out.append(char)
        elif char in "{[":
            depth += 1
        elif char in "}]":
            depth -= 1
        if not depth:
            return (yield from _skip_space())
        char = yield
    return char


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
