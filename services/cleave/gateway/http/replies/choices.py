"""What chat and text completions share: finish reasons, usage, parts, and the framing of their streams."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

import orjson

from cleave.errors import CleaveError
from cleave.gateway.http.bodies.generation import ChoicesBody
from cleave.gateway.http.replies.errors import error_reply
from cleave.gateway.http.replies.shapes import FinishName, ReplyPart, TokenUsage
from cleave.v1.inference_pb2 import LENGTH, STOP, TOOL_CALLS, Delta, GenerateResponse, Part, Usage

FINISH_NAMES: dict[int, FinishName] = {STOP: "stop", LENGTH: "length", TOOL_CALLS: "tool_calls"}


def stop_reason(delta: Delta) -> str | int | None:
    return delta.stop_token_id if delta.HasField("stop_token_id") else delta.stop_string or None


def token_usage(usage: Usage) -> TokenUsage:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def reply_part(part: Part) -> ReplyPart:
    return {"type": "image", "url": part.image.url} if part.HasField("image") else {"type": "text", "text": part.text}


class PartNumbering:
    """Numbers one choice's streamed parts, by which OpenAI's SDK joins the pieces of a text."""

    def __init__(self) -> None:
        self._index = -1
        self._in_text = False

    def render(self, parts: Iterable[Part]) -> list[ReplyPart]:
        numbered: list[ReplyPart] = []
        for part in parts:
            is_text = not part.HasField("image")
            self._index += not (is_text and self._in_text)
            self._in_text = is_text
            numbered.append({**reply_part(part), "index": self._index})
        return numbered


class ChoiceStream(ABC):
    """Turns responses into server-sent events, one choice to an event.

    Most deltas hold a piece of text and nothing else. Those are written between two prebuilt byte strings.
    """

    kind: str
    # A choice that holds only text: what stands before the text (given the choice's index) and after it.
    text_frame: tuple[bytes, bytes]

    def __init__(self, body: ChoicesBody, reply_id: str, *, logprobs: bool) -> None:
        self._id = reply_id
        self._n = body.n or 1
        self._final_usage = body.running_usage or bool(body.stream_options and body.stream_options.include_usage)
        self._running_usage = body.running_usage
        self._every_token = bool(logprobs or body.return_token_ids or body.running_usage)
        self._usage = Usage()
        self._head = b""
        self._tail = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"
        self._text_heads: list[bytes] = []
        self._text_tail = self.text_frame[1] + self._tail

    @abstractmethod
    def opening(self, index: int, *, silent: bool) -> object | None:
        """What announces a choice, if anything must. A `silent` one is opened only to keep the order."""

    @abstractmethod
    def choice(self, delta: Delta) -> object: ...

    def feed(self, response: GenerateResponse) -> bytes:
        if not self._head:
            envelope = {"id": self._id, "object": self.kind, "created": int(time.time()), "model": response.model}
            self._head = b"data: " + orjson.dumps(envelope)[:-1] + b',"choices":['
        events: list[bytes] = []
        for delta in response.deltas:
            index = delta.index
            if self._running_usage:
                self._count(delta)
            if index >= len(self._text_heads):
                events += self._open_through(index)
            if (
                self._every_token
                or delta.finish_reason
                or delta.reasoning
                or delta.HasField("prompt")
                or delta.tool_calls
                or delta.parts
            ):
                events.append(self._event(self.choice(delta)))
            elif text := delta.text:
                events += self._text_heads[index], orjson.dumps(text), self._text_tail
        if response.HasField("usage"):
            self._usage = response.usage
        return b"".join(events)

    def finish(self) -> bytes:
        return (self._head + self._usage_tail() if self._final_usage else b"") + b"data: [DONE]\n\n"

    def fail(self, error: CleaveError) -> bytes:
        return b"data: " + orjson.dumps(error_reply(error)) + b"\n\n"

    def _open_through(self, last: int) -> list[bytes]:
        events = []
        for index in range(len(self._text_heads), last + 1):
            self._text_heads.append(self._head + self.text_frame[0] % index)
            if (opening := self.opening(index, silent=index < last)) is not None:
                events.append(self._event(opening))
        return events

    def _event(self, choice: object) -> bytes:
        return self._head + orjson.dumps(choice) + (self._usage_tail() if self._running_usage else self._tail)

    def _usage_tail(self) -> bytes:
        return b'],"usage":' + orjson.dumps(token_usage(self._usage)) + b"}\n\n"

    def _count(self, delta: Delta) -> None:
        self._usage.completion_tokens += len(delta.token_ids)
        self._usage.reasoning_tokens += delta.reasoning_tokens
        if delta.index % self._n == 0:
            self._usage.prompt_tokens += len(delta.prompt.token_ids)
            self._usage.cached_tokens += delta.prompt.cached_tokens
