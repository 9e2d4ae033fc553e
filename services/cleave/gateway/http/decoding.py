"""Reads a request's bytes as JSON, and says where they are wrong."""

import codecs
import json
import math
import re

import orjson

from cleave.errors import InvalidRequest
from cleave.gateway.pacing import give_way
from cleave.protocol import limits
from cleave.protocol.bodies.base import field_path

_SURROGATE = re.compile("[\ud800-\udfff]")
# Once parsed, a short string takes some 90 bytes and a key 200. With more, one body could outgrow the budget for all.
_STRINGS, _KEYS = 1_000_000, 500_000
_EXPLAINED_BYTES = 4 << 20  # finding the field at fault takes two more copies of a body
_UNMARKED = bytes(set(range(256)) - set(b'":[]{},'))

Fault = tuple[list[str | int], str]


def decode_json(body: bytes) -> object:
    body = body.removeprefix(codecs.BOM_UTF8)
    give_way(len(body))
    _check_limits(limits.without_escapes(body))
    give_way(len(body))
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        named = _name_field(body) if len(body) <= _EXPLAINED_BYTES else None
        raise named or InvalidRequest(f"The request body is not valid JSON: {error}.") from None


def _check_limits(plain: bytes) -> None:
    marks = plain.translate(None, _UNMARKED)
    limits.check_json(marks, "")
    if len(marks) < _KEYS:
        return
    marks = marks.translate(None, b"[]{},")
    if marks.count(b'"') // 2 > _STRINGS:
        raise limits.exceeded("", _STRINGS, "JSON strings")
    if sum(map(len, marks.split(b'"')[::2])) > _KEYS:
        raise limits.exceeded("", _KEYS, "JSON keys")


def _name_field(body: bytes) -> InvalidRequest | None:
    """The standard parser lets through the values that orjson refuses, and so can show where they are."""
    try:
        fault = _find_fault(json.loads(body.decode(errors="surrogateescape"), parse_int=float))
    except ValueError:
        return None
    if fault is None or not fault[0]:
        return None
    param = field_path(fault[0])
    return InvalidRequest(f"Invalid `{param}`: {fault[1]}.", param=param)


def _find_fault(value: object) -> Fault | None:
    if isinstance(value, float) and not math.isfinite(value):
        return [], "it should be a finite number"
    if isinstance(value, str) and _SURROGATE.search(value):
        return [], "it should be valid UTF-8, with no lone surrogate"
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            if fault := _find_fault(step) or _find_fault(item):
                return [step, *fault[0]], fault[1]
    return None
