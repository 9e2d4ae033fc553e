"""Replies to POST /v1/chat/completions."""

import time
from collections.abc import Iterable
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from cleave.protocol.chat.body import ChatBody
from cleave.protocol.replies.choices import FINISH_NAMES, ChoiceStream, reply_part, stop_reason, token_usage
from cleave.protocol.replies.logprobs import RenderedPrompt, token_logprobs
from cleave.protocol.replies.pieces import Runs, long_list, one_by_one
from cleave.protocol.replies.shapes import (
    FinishName,
    PromptLogprobs,
    ReplyPart,
    TokenLogprob,
    TokenUsage,
)
from cleave.protocol.replies.whole import WholeChoice, WholeReply
from cleave.v1.inference_pb2 import Delta, Logprob, ToolCall


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class FunctionCall(TypedDict):
    name: NotRequired[str]
    arguments: str


class ReplyToolCall(TypedDict):
    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class ReplyMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str | None
    tool_calls: list[ReplyToolCall]
    multimodal_content: list[ReplyPart]
    prompt_token_ids: list[int]
    completion_token_ids: list[int]


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishName | None
    stop_reason: str | int | None


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChatChoice]
    usage: TokenUsage
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatChunkChoice(TypedDict):
    index: int
    delta: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishName | None
    stop_reason: NotRequired[str | int | None]
    prompt_logprobs: NotRequired[PromptLogprobs]


def chat_completion(body: ChatBody, request_id: str, whole: WholeReply) -> ChatCompletion:
    prompt = RenderedPrompt(body, None, whole.report(0))
    reply: ChatCompletion = {
        "id": f"chatcmpl-{request_id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": whole.model,
        "system_fingerprint": whole.fingerprint,
        "choices": one_by_one(_whole_choice(body, choice, prompt) for choice in whole.choices()),
        "usage": token_usage(whole.usage),
    }
    if body.prompt_logprobs is not None:
        reply["prompt_logprobs"] = prompt.logprobs()
    return reply


def _whole_choice(body: ChatBody, whole: WholeChoice, prompt: RenderedPrompt) -> ChatChoice:
    choice = whole.total()
    message: ReplyMessage = {
        "role": "assistant",
        "content": None if choice.tool_calls and not choice.text else choice.text,
        "refusal": None,
        "reasoning_content": choice.reasoning or None,
    }
    if choice.tool_calls:
        message["tool_calls"] = [_tool_call(call) for call in choice.tool_calls]
    if choice.parts:
        message["multimodal_content"] = [reply_part(part) for part in choice.parts]
    if body.return_token_ids:
        message["prompt_token_ids"] = prompt.token_ids()
        message["completion_token_ids"] = list(choice.token_ids)
    return {
        "index": choice.index,
        "message": message,
        "logprobs": _logprobs(whole.logprobs) if body.logprobs else None,
        "finish_reason": FINISH_NAMES.get(choice.finish_reason),
        "stop_reason": stop_reason(choice),
    }


def _logprobs(entries: Iterable[Logprob]) -> ChatLogprobs:
    return {"content": long_list(Runs(token_logprobs(entries))), "refusal": None}


def _tool_call(call: ToolCall) -> ReplyToolCall:
    rendered: ReplyToolCall = {"function": {"arguments": call.arguments}}
    if call.id:
        rendered["id"], rendered["type"] = call.id, "function"
    if call.name:
        rendered["function"]["name"] = call.name
    return rendered


class ChatStream(ChoiceStream):
    kind = "chat.completion.chunk"
    text_frame = b'{"index":%d,"delta":{"content":', b'},"logprobs":null,"finish_reason":null}'

    def __init__(self, body: ChatBody, request_id: str) -> None:
        super().__init__(body, f"chatcmpl-{request_id}", logprobs=bool(body.logprobs))
        self._body = body

    def opening(self, index: int, *, silent: bool) -> ChatChunkChoice:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def choice(self, delta: Delta, prompt: RenderedPrompt | None) -> ChatChunkChoice:
        choice: ChatChunkChoice = {
            "index": delta.index,
            "delta": self._message(delta, prompt),
            "logprobs": _logprobs(delta.logprobs) if delta.logprobs else None,
            "finish_reason": FINISH_NAMES.get(delta.finish_reason),
        }
        if delta.finish_reason:
            choice["stop_reason"] = stop_reason(delta)
        if self._body.prompt_logprobs is not None and delta.index == 0 and prompt is not None:
            choice["prompt_logprobs"] = prompt.logprobs()
        return choice

    def _message(self, delta: Delta, prompt: RenderedPrompt | None) -> ReplyMessage:
        message: ReplyMessage = {}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.text:
            message["content"] = delta.text
        if delta.tool_calls:
            message["tool_calls"] = [{**_tool_call(call), "index": call.index} for call in delta.tool_calls]
        if delta.parts:
            message["multimodal_content"] = self._parts[delta.index].render(delta.parts)
        if self._body.return_token_ids:
            if prompt is not None:
                message["prompt_token_ids"] = prompt.token_ids()
            message["completion_token_ids"] = list(delta.token_ids)
        return message
