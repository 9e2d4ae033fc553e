"""Replies to POST /v1/responses."""

import time
from collections.abc import Iterable, Iterator

from cleave.errors import CleaveError, Overloaded
from cleave.protocol.replies.errors import error_reply
from cleave.protocol.replies.logprobs import token_logprobs
from cleave.protocol.replies.order import around_text
from cleave.protocol.replies.pieces import Runs, pieces
from cleave.protocol.replies.shapes import TokenLogprob
from cleave.protocol.responses.body import ResponseBody
from cleave.protocol.responses.items import CALL_ITEMS, Event, GrowingAnswer, GrowingCall, GrowingReasoning, Item
from cleave.protocol.responses.shapes import ItemStatus, ModelResponse, ResponseUsage
from cleave.v1.inference_pb2 import LENGTH, Delta, GenerateResponse, ToolCall, Usage


class ResponseBuilder:
    """Grows a response from deltas and tells of each change. A reply that is not streamed ignores the events."""

    def __init__(self, body: ResponseBody, request_id: str) -> None:
        self._request_id = request_id
        self._response = _empty_response(body, request_id)
        self._tools = body.toolbox
        self._items: list[Item] = []
        self._calls: dict[int, GrowingCall] = {}
        # Of tokens whose text is still held back.
        self._logprobs: list[Runs[TokenLogprob]] = []
        self._started = False
        self._status: ItemStatus = "completed"

    def add(self, response: GenerateResponse) -> list[Event]:
        events: list[Event] = []
        if not self._started:
            self._started = True
            self._response["model"] = response.model
            events += [(name, {"response": self.render()}) for name in ("created", "in_progress")]
        for delta in response.deltas:
            self._add_delta(delta, events)
        if response.HasField("usage"):
            self._response["usage"] = _usage(response.usage)
        return events

    def finish(self) -> list[Event]:
        events = [] if self._items else self._begin(GrowingAnswer(self._request_id, 0))
        events += self._items[-1].close(self._status)
        self._response["status"] = self._status
        if self._status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*events, (self._status, {"response": self.render()})]

    def fail(self, error: CleaveError) -> Event:
        if self._items:
            self._items[-1].status = "incomplete"
        self._response["status"] = "failed"
        self._response["error"] = {
            "code": "rate_limit_exceeded" if isinstance(error, Overloaded) else "server_error",
            "message": error.message,
        }
        return "failed", {"response": self.render()}

    def render(self) -> ModelResponse:
        return {**self._response, "output": [item.render() for item in self._items]}

    def _add_delta(self, delta: Delta, events: list[Event]) -> None:
        if delta.logprobs:
            self._logprobs.append(Runs.at_once(token_logprobs(delta.logprobs)))
        if delta.reasoning:
            if not isinstance(reasoning := self._last(), GrowingReasoning):
                events += self._begin(reasoning := GrowingReasoning(self._request_id, len(self._items)))
            events.append(reasoning.add(delta.reasoning))
        before, after = around_text(delta, self._calls)
        self._add_calls(before, events)
        if delta.text:
            if not isinstance(answer := self._last(), GrowingAnswer):
                events += self._begin(answer := GrowingAnswer(self._request_id, len(self._items)))
            events.append(answer.add(delta.text, self._logprobs))
        self._add_calls(after, events)
        if delta.text or delta.reasoning or delta.tool_calls:
            self._logprobs = []
        if delta.finish_reason == LENGTH:
            self._status = "incomplete"

    def _add_calls(self, pieces: list[ToolCall], events: list[Event]) -> None:
        for piece in pieces:
            if piece.index not in self._calls:
                callee = self._tools.callee(piece.name)
                kind = CALL_ITEMS[callee.tool.type]
                self._calls[piece.index] = kind(self._request_id, len(self._items), piece.id, callee)
                events += self._begin(self._calls[piece.index])
            if piece.arguments:
                events += self._calls[piece.index].add(piece.arguments)

    def _last(self) -> Item | None:
        return self._items[-1] if self._items else None

    def _begin(self, item: Item) -> list[Event]:
        closing = self._items[-1].close("completed") if self._items else []
        self._items.append(item)
        return closing + item.open()


class ResponseStream:
    """A response's events, numbered and framed as server-sent events."""

    def __init__(self, body: ResponseBody, request_id: str) -> None:
        self._builder = ResponseBuilder(body, request_id)
        self._sequence = -1

    def feed(self, response: GenerateResponse) -> Iterator[bytes]:
        return self._frames(self._builder.add(response))

    def finish(self) -> Iterator[bytes]:
        return self._frames(self._builder.finish())

    def fail(self, error: CleaveError) -> Iterator[bytes]:
        # The event's own fields are the documented ones; OpenAI's SDK raises only on the nested `error`.
        reply = error_reply(error)
        fields: dict[str, object] = {"code": error.code, "message": error.message, "param": error.param or None}
        yield from self._frame("error", {**fields, **reply})
        yield from self._frames([self._builder.fail(error)])

    def _frames(self, events: Iterable[Event]) -> Iterator[bytes]:
        for name, fields in events:
            yield from self._frame(f"response.{name}", fields)

    def _frame(self, kind: str, fields: dict[str, object]) -> Iterator[bytes]:
        self._sequence += 1
        yield b"event: %b\ndata: " % kind.encode()
        yield from pieces({"type": kind, "sequence_number": self._sequence, **fields})
        yield b"\n\n"


def _empty_response(body: ResponseBody, request_id: str) -> ModelResponse:
    asked = body.model_dump(include={"tools", "tool_choice", "text"}, by_alias=True, exclude_none=True)
    return {
        "id": f"resp_{request_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": "",
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "previous_response_id": None,
        "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
        "store": False,
        "temperature": body.temperature,
        "text": asked.get("text") or {"format": {"type": "text"}},
        "tool_choice": asked.get("tool_choice", "auto"),
        "tools": asked.get("tools", []),
        "top_p": body.top_p,
        "truncation": "disabled",
    }


def _usage(usage: Usage) -> ResponseUsage:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
