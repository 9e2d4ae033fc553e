"""Chooses a conversation's adaptations by trying them on its skeleton, in which each text is a short number."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from cleave.errors import ContextLengthExceeded, InvalidRequest
from cleave.preprocessor.adaptations import Adaptation
from cleave.preprocessor.conversation import REASONING_KEYS, Turn, text_part
from cleave.preprocessor.listings import Listed
from cleave.preprocessor.probes import probe_tool

_NUMBER = re.compile(r"80417\d{7}")


class Skeleton:
    def __init__(self, turns: list[Turn], render: Callable[[list[Turn], list[Listed]], str], *, listed: bool) -> None:
        """`listed` tells whether the template is to show tools too."""
        self._render = render
        self._numbers: set[str] = set()
        self._tools = [probe_tool(self._number())] if listed else []
        self._turns = [self._turn(turn) for turn in turns]

    def fewest(self, adaptations: Sequence[Adaptation]) -> list[Adaptation]:
        """Takes them in order until the template shows all that it can, then gives back those that it can spare."""
        turns, least = self._turns, self._lost(self._turns)
        taken: list[Adaptation] = []
        best: list[Adaptation] = []
        for adaptation in adaptations:
            if least and (adapted := adaptation(turns)) != turns:
                turns = adapted
                taken.append(adaptation)
                if (lost := self._lost(turns)) < least:
                    least, best = lost, list(taken)
        for at in reversed(range(len(best) - 1)):
            fewer = best[:at] + best[at + 1 :]
            if self._lost(adapt(self._turns, fewer)) <= least:
                best = fewer
        return best

    def _lost(self, turns: list[Turn]) -> float:
        try:
            return len(self._numbers.difference(_NUMBER.findall(self._render(turns, self._tools))))
        except ContextLengthExceeded:
            raise
        except InvalidRequest:
            return math.inf

    def _number(self) -> str:
        self._numbers.add(number := f"80417{len(self._numbers):07}")
        return number

    def _turn(self, turn: Turn) -> Turn:
        """Reasoning gets no number, since templates drop an earlier turn's on purpose."""
        parts = [text_part(self._number()) if part.get("text", "").strip() else part for part in turn["content"]]
        bare = turn | {"content": parts} | {key: "a" for key in REASONING_KEYS if key in turn}
        if "tool_calls" in turn:
            bare["tool_calls"] = [self._call(call) for call in turn["tool_calls"]]
        return bare

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        given, number = call["function"]["arguments"], self._number()
        arguments = {"a": number} if isinstance(given, dict) else number if isinstance(given, str) else [number]
        return call | {"function": {"name": "a", "arguments": arguments}}


def adapt(turns: list[Turn], adaptations: Sequence[Adaptation]) -> list[Turn]:
    for adaptation in adaptations:
        turns = adaptation(turns)
    return turns
