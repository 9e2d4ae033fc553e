"""Adds a stream of deltas up to one delta per choice."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from cleave.v1.inference_pb2 import Delta, GenerateResponse, Logprob, Part, PromptReport, ToolCall, Usage

_BATCH_BYTES = 1 << 15


class WholeReply:
    """Logprobs are kept serialized, in a fraction of the memory that their messages take."""

    def __init__(self) -> None:
        self.model = ""
        self.fingerprint = ""
        self.usage = Usage()
        self._choices: defaultdict[int, WholeChoice] = defaultdict(WholeChoice)
        self._reports: dict[int, bytes] = {}

    def add(self, response: GenerateResponse) -> None:
        self.model, self.fingerprint = response.model, response.system_fingerprint
        for delta in response.deltas:
            self._choices[delta.index].add(delta)
            if delta.HasField("prompt"):
                self._reports[delta.index] = delta.prompt.SerializeToString()
        if response.HasField("usage"):
            self.usage = response.usage

    def choices(self) -> list["WholeChoice"]:
        """In index order."""
        return [self._choices[index] for index in sorted(self._choices)]

    def report(self, index: int) -> PromptReport:
        return PromptReport.FromString(self._reports.get(index, b""))


class _Logprobs:
    def __init__(self) -> None:
        self._batches = [bytearray()]  # each a Delta, since serialized messages merge by being joined

    def add(self, delta: Delta) -> None:
        if len(self._batches[-1]) > _BATCH_BYTES:
            self._batches.append(bytearray())
        self._batches[-1] += Delta(logprobs=delta.logprobs).SerializeToString()

    def __iter__(self) -> Iterator[Logprob]:
        for batch in self._batches:
            yield from Delta.FromString(bytes(batch)).logprobs


class WholeChoice:
    def __init__(self) -> None:
        self.logprobs = _Logprobs()
        self._merged = Delta()
        self._text = bytearray()
        self._reasoning = bytearray()

    def add(self, delta: Delta) -> None:
        merged = self._merged
        merged.index = delta.index
        merged.token_ids.extend(delta.token_ids)
        self._text += delta.text.encode()
        if delta.reasoning:
            self._reasoning += delta.reasoning.encode()
        if delta.tool_calls or delta.parts:
            merged.tool_calls.extend(delta.tool_calls)
            merged.parts.extend(delta.parts)
        if delta.logprobs:
            self.logprobs.add(delta)
        if delta.finish_reason:
            merged.finish_reason, merged.reasoning_tokens = delta.finish_reason, delta.reasoning_tokens
            if reason := delta.WhichOneof("stop_reason"):
                setattr(merged, reason, getattr(delta, reason))

    def with_logprobs(self) -> Delta:
        total = self.total()
        total.logprobs.extend(self.logprobs)
        return total

    def total(self) -> Delta:
        """With whole tool calls and whole text parts, and without the logprobs and the prompt's report."""
        total = Delta()
        total.CopyFrom(self._merged)
        total.text, total.reasoning = self._text.decode(), self._reasoning.decode()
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
