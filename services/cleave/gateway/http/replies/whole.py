"""Adds a stream of deltas up to one delta per choice."""

from collections import defaultdict
from itertools import groupby

from cleave.v1.inference_pb2 import Delta, GenerateResponse, Part, ToolCall, Usage


class WholeReply:
    def __init__(self) -> None:
        self.model = ""
        self.usage = Usage()
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)

    def add(self, response: GenerateResponse) -> None:
        self.model = response.model
        for delta in response.deltas:
            self._choices[delta.index].add(delta)
        if response.HasField("usage"):
            self.usage = response.usage

    def choices(self) -> list[Delta]:
        """In index order, with whole tool calls and whole text parts."""
        return [choice.total() for _, choice in sorted(self._choices.items())]


class _Choice:
    def __init__(self) -> None:
        self._merged = Delta()
        self._text: list[str] = []
        self._reasoning: list[str] = []

    def add(self, delta: Delta) -> None:
        # Merging appends lists, but replaces strings.
        self._merged.MergeFrom(delta)
        self._text.append(delta.text)
        self._reasoning.append(delta.reasoning)

    def total(self) -> Delta:
        total = Delta()
        total.CopyFrom(self._merged)
        total.text, total.reasoning = "".join(self._text), "".join(self._reasoning)
        del total.tool_calls[:], total.parts[:]

        pieces = sorted(self._merged.tool_calls, key=lambda piece: piece.index)
        for _, call in groupby(pieces, key=lambda piece: piece.index):
            total.tool_calls.append(_whole_call(list(call)))
        for is_image, run in groupby(self._merged.parts, key=lambda part: part.HasField("image")):
            parts = list(run)
            total.parts.extend(parts if is_image else [Part(text="".join(part.text for part in parts))])
        return total


def _whole_call(pieces: list[ToolCall]) -> ToolCall:
    return ToolCall(
        index=pieces[0].index,
        id="".join(piece.id for piece in pieces),
        name="".join(piece.name for piece in pieces),
        arguments="".join(piece.arguments for piece in pieces),
    )
