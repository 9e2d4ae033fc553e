"""Reads a request's bytes as JSON, and says where they are wrong."""

import codecs
import json
import math
import re

import orjson

from cleave.errors import InvalidRequest
from cleave.gateway import limits
from cleave.gateway.http.bodies.base import field_path

_SURROGATE = re.compile("[\ud800-\udfff]")
_KEYS = 500_000  # each takes some 200 bytes once it is parsed and validated
_NOT_QUOTE_OR_COLON = bytes(set(range(256)) - set(b'":'))

Fault = tuple[list[str | int], str]


def decode_json(body: bytes) -> object:
    body = body.removeprefix(codecs.BOM_UTF8)
    limits.check_json(body, "")
    if body.count(b":") > _KEYS and _count_keys(body) > _KEYS:
        raise limits.exceeded("", _KEYS, "JSON keys")
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise _name_field(body) or InvalidRequest(f"The request body is not valid JSON: {error}.") from None


def _count_keys(body: bytes) -> int:
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_QUOTE_OR_COLON)
    return sum(map(len, marks.replace(b'""', b"").split(b'"')[::2]))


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
