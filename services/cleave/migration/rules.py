"""What a rule for a flag is, and the rules that many flags share."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

Arity = Literal["switch", "one", "many"]


@dataclass(frozen=True)
class Meaning:
    settings: Mapping[str, Any] = field(default_factory=dict)  # what stands for the flag here
    idle: str = ""  # or why it has no effect


# From a flag's value, as text or as Python has it, and all the others. ValueError refuses it, and says why.
Rule = Callable[[Any, Mapping[str, Any]], Meaning]


@dataclass(frozen=True)
class ForeignFlag:
    arity: Arity
    rule: Rule


def flags(rule: Rule, *, switches: str = "", values: str = "", lists: str = "") -> dict[str, ForeignFlag]:
    """The flags are named with spaces between them."""
    named: dict[Arity, str] = {"switch": switches, "one": values, "many": lists}
    return {name: ForeignFlag(arity, rule) for arity, names in named.items() for name in names.split()}


def idle(reason: str) -> Rule:
    return lambda value, _: Meaning(idle=reason)


def refused(reason: str, but: str = "", idle: str = "") -> Rule:
    """The values in `but` ask for nothing new, and neither does a switch that is off."""

    def rule(value: Any, _: Mapping[str, Any]) -> Meaning:
        if word(value) in (*but.split(), "false", "off", "no", "0", "{}", "[]"):
            return Meaning(idle=idle or "it asks for what Cleave does anyway.")
        raise ValueError(reason)

    return rule


def becomes(setting: str, convert: Callable[[Any], Any] = lambda value: value) -> Rule:
    """A value that converts to None leaves the setting's default."""
    return lambda value, _: Meaning({} if (own := convert(value)) is None else {setting: own})


def word(value: Any) -> str:
    return str(value).strip().lower().removeprefix("torch.")


def number(value: Any) -> float:
    return TypeAdapter(float).validate_python(value)


def truth(value: Any) -> bool:
    return TypeAdapter(bool).validate_python(value)


def json_object(value: Any) -> dict[str, Any]:
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not a JSON object: {error}") from None
    if not isinstance(found, dict):
        raise ValueError("this is not a JSON object")
    return found
