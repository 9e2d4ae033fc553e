"""Reads the JSON that a request carries in its string fields."""

from typing import Any

import orjson

from cleave.errors import InvalidRequest

MAX_DEPTH = 64


def read_json(text: str, param: str) -> Any:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"`{param}` is not valid JSON: {error}.", param=param) from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nests:
            return value
        level = [item for nest in nests for item in nest]
    raise InvalidRequest(f"`{param}` is nested more than {MAX_DEPTH} levels deep.", param=param)


def read_object(text: str, param: str) -> dict[str, Any]:
    """An empty text is an empty object."""
    value = read_json(text, param) if text else {}
    if not isinstance(value, dict):
        raise InvalidRequest(f"`{param}` must be a JSON object.", param=param)
    return value
