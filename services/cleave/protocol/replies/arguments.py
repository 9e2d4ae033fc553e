"""A tool call's arguments, for the APIs that give them as values instead of text."""

from typing import cast

import orjson
from pydantic_core import from_json, to_json

from cleave.protocol.bodies.base import JsonObject


def read_arguments(text: str) -> JsonObject:
    """Of a call that was cut short, as much as was written. What is no JSON is kept as text, under `arguments`."""
    try:
        value = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return {"arguments": text} if text else {}
    return value if isinstance(value, dict) else {}


def arguments_object(text: str) -> JsonObject:
    """Ready for a reply. orjson itself writes no integer of over 64 bits."""
    return cast("JsonObject", orjson.Fragment(to_json(read_arguments(text), inf_nan_mode="null")))
