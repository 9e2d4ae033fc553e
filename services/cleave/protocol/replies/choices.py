"""What chat and text completions share: finish reasons, usage, parts, and the framing of their streams."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

import orjson

from cleave.errors import CleaveError
from cleave.protocol.bodies.generation import ChoicesBody
from cleave.protocol.replies.errors import error_reply
from cleave.protocol.replies.logprobs import RenderedPrompt
from cleave.protocol.replies.pieces import pieces
from cleave.protocol.replies.reports import Reports
from cleave.protocol.replies.shapes import FinishName, ReplyPart, TokenUsage
from cleave.v1.inference_pb2 import LENGTH, STOP, TOOL_CALLS, Delta, GenerateResponse, Part, PromptReport, Usage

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

    def __init__(self, body: ChoicesBody, reply_id: str, *, logprobs: bool, scored: int | None = None) -> None:
        self._id = reply_id
        self._n = body.n or 1
        self._reported = body.reports_prompt
        self._final_usage = body.running_usage or bool(body.stream_options and body.stream_options.include_usage)
        self._running_usage = body.running_usage
        self._every_token = bool(logprobs or body.return_token_ids or body.running_usage)
        self._rendered = partial(RenderedPrompt, body, scored)
        self._parts: defaultdict[int, PartNumbering] = defaultdict(PartNumbering)
        self._usage = Usage()
        self._reports = Reports(self._n)
        self._prompt: tuple[int, RenderedPrompt] | None = None  # the last that a choice began with, and its index
        self._head = b""
        self._tail = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"
        self._text_heads: list[bytes] = []
        self._text_tail = self.text_frame[1] + self._tail

    @abstractmethod
    def opening(self, index: int, *, silent: bool) -> object | None:
        """What announces a choice, if anything must. A `silent` one is opened only to keep the order."""

    @abstractmethod
    def choice(self, delta: Delta, prompt: RenderedPrompt | None) -> object:
        """`prompt` comes with a choice's first delta."""

    def feed(self, response: GenerateResponse) -> Iterator[bytes]:
        """No choice may come before its prompt's report."""
        if not self._head:
            envelope = {"id": self._id, "object": self.kind, "created": int(time.time()), "model": response.model}
            envelope["system_fingerprint"] = response.system_fingerprint
            self._head = b"data: " + orjson.dumps(envelope)[:-1] + b',"choices":['
        for delta in response.deltas:
            index = delta.index
            if self._running_usage:
                self._count(delta)
            if index >= len(self._text_heads):
                yield from self._open_through(index)
            if (
                self._every_token
                or delta.finish_reason
                or delta.reasoning
                or delta.HasField("prompt")
                or delta.tool_calls
                or delta.parts
            ):
                yield from self._event(self.choice(delta, self._begin(delta) if delta.HasField("prompt") else None))
            elif text := delta.text:
                yield self._text_heads[index] + orjson.dumps(text) + self._text_tail
        if response.HasField("usage"):
            self._usage = response.usage

    def finish(self) -> Iterator[bytes]:
        yield (self._head + self._usage_tail() if self._final_usage else b"") + b"data: [DONE]\n\n"

    def fail(self, error: CleaveError) -> Iterator[bytes]:
        yield b"data: " + orjson.dumps(error_reply(error)) + b"\n\n"

    def _begin(self, delta: Delta) -> RenderedPrompt | None:
        if not self._reported:
            return None
        prompt, choice = divmod(delta.index, self._n)
        if not choice:
            self._reports.keep(delta)
            self._prompt = prompt, self._rendered(delta.prompt)
        else:
            report = self._reports.take(delta.index)
            if self._prompt is None or self._prompt[0] != prompt:
                self._prompt = prompt, self._rendered(PromptReport.FromString(report))
        return self._prompt[1]

    def _open_through(self, last: int) -> Iterator[bytes]:
        for index in range(len(self._text_heads), last + 1):
            self._text_heads.append(self._head + self.text_frame[0] % index)
            if (opening := self.opening(index, silent=index < last)) is not None:
                yield from self._event(opening)

    def _event(self, choice: object) -> Iterator[bytes]:
        yield self._head
        yield from pieces(choice)
        yield self._usage_tail() if self._running_usage else self._tail

    def _usage_tail(self) -> bytes:
        return b'],"usage":' + orjson.dumps(token_usage(self._usage)) + b"}\n\n"

    def _count(self, delta: Delta) -> None:
        self._usage.completion_tokens += len(delta.token_ids)
        self._usage.reasoning_tokens += delta.reasoning_tokens
        if delta.index % self._n == 0:
            self._usage.prompt_tokens += len(delta.prompt.token_ids)
            self._usage.cached_tokens += delta.prompt.cached_tokens
