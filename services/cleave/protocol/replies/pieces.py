"""JSON that is written in pieces, so that a long list is never held whole nor rendered in one go.

A long list stands in a reply as a `_Later`, which is read once, in the order of the text.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain, islice, tee
from typing import Generic, Self, TypeVar, cast

import orjson

Item = TypeVar("Item")

# JSON text has no bare NUL, so one can mark a place in it.
_GAP = b"\0"
_GAP_FRAGMENT = orjson.Fragment(_GAP)


class _Later:
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.pieces = pieces


class Runs(Generic[Item]):
    """A list's items, rendered `size` at a time. Those that are `kept` are rendered once, and may be read often."""

    def __init__(self, items: Iterable[Item], size: int = 16, *, kept: bool = False) -> None:
        each = iter(items)
        runs = (orjson.dumps(run)[1:-1] for run in iter(lambda: list(islice(each, size)), []))
        self._runs: Iterator[bytes] = tee(runs, 1)[0] if kept else runs
        self._kept = kept

    @classmethod
    def at_once(cls, items: Iterable[Item]) -> Self:
        """Rendered now, so as to keep nothing that the items were made from."""
        runs = cls(items, kept=True)
        runs._runs = iter(list(runs._runs))
        return runs

    def __iter__(self) -> Iterator[bytes]:
        return copy(self._runs) if self._kept else self._runs


def pieces(value: object) -> Iterator[bytes]:
    gaps: list[_Later] = []

    def leave_gap(later: _Later) -> orjson.Fragment:
        gaps.append(later)
        return _GAP_FRAGMENT

    first, *rest = orjson.dumps(value, default=leave_gap).split(_GAP)
    yield first
    for gap, text in zip(gaps, rest, strict=True):
        yield from gap.pieces
        yield text


def long_list(*parts: Runs[Item]) -> list[Item]:
    return cast("list[Item]", _Later(_list([run] for run in chain(*parts))))


def one_by_one(items: Iterable[Item]) -> list[Item]:
    """A list whose items may hold long lists."""
    return cast("list[Item]", _Later(_list(map(pieces, items))))


def long_string(parts: Iterable[bytes]) -> str:
    """Of characters that need no escaping."""
    return cast("str", _Later(chain([b'"'], parts, [b'"'])))


def _list(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield b"["
    for count, item in enumerate(items):
        if count:
            yield b","
        yield from item
    yield b"]"
