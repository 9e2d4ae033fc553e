"""Reads a command line as vLLM's and FastDeploy's parsers do."""

import json
import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cleave.errors import StartupError
from cleave.migration.flags import SHORT
from cleave.migration.rules import Arity

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")
_TRUTHS = ("true", "false", "yes", "no", "on", "off", "1", "0")


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


@dataclass(frozen=True)
class Argument:
    name: str
    value: Any
    follows: int  # the `--model` that came last before it, counted from 0


@dataclass
class CommandLine:
    arguments: list[Argument] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)  # the words that are left to click


def read_command_line(words: Sequence[str], arities: Mapping[str, Arity], others: Mapping[str, int]) -> CommandLine:
    """`others` are the command's flags that are no settings, each with the number of its values."""
    line, left, models = CommandLine(), deque(words), 0
    while left:
        word = left.popleft()
        if not _FLAG.match(word):
            if models or "model" not in arities or word.startswith("-"):
                line.rest.append(word)
            else:
                line.arguments.append(Argument("model", word, 0))
                models = 1
            continue
        flag, equals, attached = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
        if (own := flag.replace("_", "-")) in others:
            line.rest.append(own + equals + attached)
            line.rest += [left.popleft() for _ in range(0 if equals else min(others[own], len(left)))]
            continue
        spelled, *keys = flag.lstrip("-").split(".")
        name = _full_name(spelled.replace("-", "_"), arities)
        if name not in arities and arities.get(name.removeprefix("no_")) == "switch" and not equals:
            name, values = name.removeprefix("no_"), ["false"]
        elif name in arities:
            values = _values(flag, "one" if keys else arities[name], [attached] if equals else [], left)
        else:  # it is refused later, with whatever else is wrong
            values = [" ".join([attached, *_bare_words(left)])]
        for value in values:
            models += name == "model"
            line.arguments.append(Argument(name, _nested(keys, value) if keys else value, max(models - 1, 0)))
    return line


def _full_name(name: str, known: Collection[str]) -> str:
    """A flag may be cut short, as long as it begins no other."""
    if name in known or name in SHORT:
        return SHORT.get(name, name)
    longer = [other for other in known if other.startswith(name)]
    return longer[0] if len(longer) == 1 else name


def _values(flag: str, arity: Arity, values: list[str], left: deque[str]) -> list[str]:
    if arity == "switch":
        return values or [left.popleft() if left and left[0].lower() in _TRUTHS else "true"]
    if not values:
        if not left or (left[0].startswith("--") and _FLAG.match(left[0])):
            raise StartupError(f"{flag} needs a value.")
        values = [left.popleft()]
    return values + _bare_words(left) if arity == "many" else values


def _bare_words(left: deque[str]) -> list[str]:
    words = []
    while left and not left[0].startswith("-"):
        words.append(left.popleft())
    return words


def _nested(keys: Sequence[str], text: str) -> Any:
    """`--flag.a.b 1` stands for `--flag '{"a": {"b": 1}}'`, and `--flag.a+ x,y` for a list in `a`."""
    value: Any = text
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
    value = text.split(",") if keys[-1].endswith("+") else value
    for key in reversed(keys):
        value = {key.removesuffix("+"): value}
    return value
