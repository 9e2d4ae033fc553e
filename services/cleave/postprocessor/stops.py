"""Finds stop strings in streamed text, and holds back whatever could still become one.

This is Aho-Corasick with its states made when the text first reaches them, so a request's many long stops cost
nothing up front, and a character costs the same however many there are.
"""

import re
from collections.abc import Iterable, Sequence

# Surrogates, which no decoded text holds.
_STAND_INS = range(0xD800, 0xE000)
_STAND_IN = re.compile("[\ud800-\udfff]")


class _Prefix:
    """The first `length` characters of some stops."""

    __slots__ = ("length", "longer", "match", "stops", "suffix")

    def __init__(self, length: int) -> None:
        self.length = length
        self.stops: list[str] = []
        self.longer: dict[str, _Prefix] = {}
        self.suffix: _Prefix | None = None  # the longest prefix that ends this one
        self.match = ""  # the longest stop that ends this one

    def expand(self, suffix: "_Prefix | None") -> None:
        self.suffix = suffix
        self.match = suffix.match if suffix else ""
        for stop in self.stops:
            if len(stop) == self.length:
                self.match = stop
                continue
            char = stop[self.length]
            if char not in self.longer:
                self.longer[char] = _Prefix(self.length + 1)
            self.longer[char].stops.append(stop)
        del self.stops[1:]


class Stops(_Prefix):
    """A job's stops. A state depends on them alone, so the matchers of all its choices share the states.

    A token that gives no text can still be part of a stop. It is then matched as a character that stands in for it.
    """

    def __init__(self, stops: Iterable[str], mute: Sequence[str] = ()) -> None:
        """`mute` has the texts of such tokens."""
        super().__init__(0)
        self.stand_ins = dict(zip(mute, map(chr, _STAND_INS), strict=False))
        spelled = re.compile("|".join(map(re.escape, sorted(self.stand_ins, key=len, reverse=True))) or "(?!)")
        self.given = {spelled.sub(lambda found: self.stand_ins[found[0]], stop): stop for stop in stops}
        self.stops = ["", *dict.fromkeys([*self.given, *self.given.values()])]
        self.expand(None)


class StopMatcher:
    """The stop that ends first wins; of two that end together, the longer."""

    def __init__(self, stops: Stops, *, include: bool) -> None:
        self.found = ""
        # While false, stops pass as text.
        self.armed = True
        self._include = include
        self._empty = stops
        self._held: _Prefix = stops

    def add(self, text: str) -> str:
        """The text that can no longer be part of a stop. Once `found` is set, nothing more may be added."""
        before = held = self._held
        if held is self._empty and held.longer.keys().isdisjoint(text):
            return self.shown(text)
        for used, char in enumerate(text, 1):
            held = self._step(held, char)
            if held.match and self.armed:
                self.found, self._held = self._empty.given.get(held.match, held.match), self._empty
                released = self.shown(_all_but(len(held.match), before, text[:used]))
                return released + self.found if self._include else released
        self._held = held
        return self.shown(_all_but(held.length, before, text))

    def flush(self) -> str:
        """Releases the held text: nothing follows that could complete it."""
        held, self._held = self._held, self._empty
        return self.shown(held.stops[0][: held.length])

    def shown(self, text: str) -> str:
        return _STAND_IN.sub("", text) if self._empty.stand_ins else text

    def _step(self, held: _Prefix, char: str) -> _Prefix:
        unexpanded = []
        reached: _Prefix = self._empty
        prefix: _Prefix | None = held
        while prefix:
            if longer := prefix.longer.get(char):
                if longer.suffix:
                    reached = longer
                    break
                unexpanded.append(longer)
            prefix = prefix.suffix
        for longer in reversed(unexpanded):
            longer.expand(reached)
            reached = longer
        return reached


def _all_but(last: int, held: _Prefix, text: str) -> str:
    """`held` and `text` joined, less their last characters, without copying what stays held."""
    return held.stops[0][: min(held.length, held.length + len(text) - last)] + text[: max(len(text) - last, 0)]
