"""Replies to POST /v1/messages."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import orjson

from cleave.errors import CleaveError
from cleave.protocol.anthropic.body import MessagesBody
from cleave.protocol.anthropic.errors import message_error
from cleave.protocol.anthropic.shapes import AssistantMessage, MessageUsage, ReplyBlock, StopReason
from cleave.protocol.replies.arguments import arguments_object
from cleave.protocol.replies.order import around_text
from cleave.v1.inference_pb2 import LENGTH, TOOL_CALLS, Delta, GenerateResponse, ToolCall, Usage

Event = Mapping[str, object]

# For each kind of block: its deltas' type, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
# Clients keep only thinking that has one. Nothing checks it.
_SIGNATURE = "cleave"


@dataclass
class _GrowingBlock:
    kind: str
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)

    def add(self, piece: str) -> Event:
        self.pieces.append(piece)
        kind, name = _DELTAS[self.kind]
        return self._delta({"type": kind, name: piece})

    def open(self) -> Event:
        return {"type": "content_block_start", "index": self.index, "content_block": self.render()}

    def close(self) -> Iterator[Event]:
        if self.kind == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": self.index}

    def render(self) -> ReplyBlock:
        text = "".join(self.pieces)
        if self.call is not None:
            return {"type": "tool_use", "id": self.call.id, "name": self.call.name, "input": arguments_object(text)}
        if self.kind == "thinking":
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
        return {"type": "text", "text": text}

    def _delta(self, delta: dict[str, str]) -> Event:
        return {"type": "content_block_delta", "index": self.index, "delta": delta}


class MessageBuilder:
    """Grows a message from deltas and tells of each change. A reply that is not streamed ignores the events."""

    def __init__(self, body: MessagesBody, request_id: str) -> None:
        self._id = f"msg_{request_id}"
        self._most_tokens = body.max_tokens if body.response_max_tokens is None else None
        self._model: str | None = None
        self._blocks: list[_GrowingBlock] = []
        self._calls: dict[int, _GrowingBlock] = {}
        self._usage = Usage()
        self._ending = Delta()

    def add(self, response: GenerateResponse) -> list[Event]:
        events: list[Event] = []
        if self._model is None:
            self._model = response.model
            for delta in response.deltas[:1]:
                self._usage = Usage(prompt_tokens=len(delta.prompt.token_ids), cached_tokens=delta.prompt.cached_tokens)
            events.append({"type": "message_start", "message": self.render()})
        for delta in response.deltas:
            events += self._add_prose("thinking", delta.reasoning)
            before, after = around_text(delta, self._calls)
            events += [*self._add_calls(before), *self._add_prose("text", delta.text), *self._add_calls(after)]
            if delta.finish_reason:
                self._ending = Delta(finish_reason=delta.finish_reason, stop_string=delta.stop_string)
        if response.HasField("usage"):
            self._usage = response.usage
        return events

    def finish(self) -> list[Event]:
        stop = {"stop_reason": self._stop_reason(), "stop_sequence": self._ending.stop_string or None}
        ending = {"type": "message_delta", "delta": stop, "usage": _usage(self._usage)}
        return [*(self._blocks[-1].close() if self._blocks else ()), ending, {"type": "message_stop"}]

    def render(self) -> AssistantMessage:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model or "",
            "content": [block.render() for block in self._blocks],
            "stop_reason": self._stop_reason(),
            "stop_sequence": self._ending.stop_string or None,
            "usage": _usage(self._usage),
        }

    def _add_prose(self, kind: str, text: str) -> Iterator[Event]:
        if text:
            if not self._blocks or self._blocks[-1].kind != kind:
                yield from self._begin(kind)
            yield self._blocks[-1].add(text)

    def _add_calls(self, pieces: list[ToolCall]) -> Iterator[Event]:
        for piece in pieces:
            if piece.index not in self._calls:
                yield from self._begin("tool_use", ToolCall(id=piece.id, name=piece.name))
                self._calls[piece.index] = self._blocks[-1]
            if piece.arguments:
                yield self._calls[piece.index].add(piece.arguments)

    def _begin(self, kind: str, call: ToolCall | None = None) -> Iterator[Event]:
        if self._blocks:
            yield from self._blocks[-1].close()
        self._blocks.append(_GrowingBlock(kind, len(self._blocks), call))
        yield self._blocks[-1].open()

    def _stop_reason(self) -> StopReason | None:
        if not (reason := self._ending.finish_reason):
            return None
        if reason == LENGTH:
            cut_early = self._usage.completion_tokens < (self._most_tokens or 0)
            return "model_context_window_exceeded" if cut_early else "max_tokens"
        return "tool_use" if reason == TOOL_CALLS else "stop_sequence" if self._ending.stop_string else "end_turn"


class MessageStream:
    """A message's events, framed as server-sent events."""

    def __init__(self, body: MessagesBody, request_id: str) -> None:
        self._builder = MessageBuilder(body, request_id)
        self._request_id = request_id

    def feed(self, response: GenerateResponse) -> Iterator[bytes]:
        return _frames(self._builder.add(response))

    def finish(self) -> Iterator[bytes]:
        return _frames(self._builder.finish())

    def fail(self, error: CleaveError) -> Iterator[bytes]:
        return _frames([message_error(error, error.status, error.code, self._request_id)])


def _frames(events: Iterable[Event]) -> Iterator[bytes]:
    return (b"event: %b\ndata: %b\n\n" % (str(event["type"]).encode(), orjson.dumps(event)) for event in events)


def _usage(usage: Usage) -> MessageUsage:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
