"""Replies to POST /v1/chat/completions."""

import time
from collections import defaultdict

from cleave.gateway.http.bodies.chat import ChatBody
from cleave.gateway.http.replies.choices import (
    FINISH_NAMES,
    ChoiceStream,
    PartNumbering,
    reply_part,
    stop_reason,
    token_usage,
)
from cleave.gateway.http.replies.logprobs import prompt_logprobs, token_logprobs
from cleave.gateway.http.replies.shapes import (
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatLogprobs,
    ReplyMessage,
    ReplyToolCall,
)
from cleave.gateway.http.replies.whole import WholeReply
from cleave.v1.inference_pb2 import Delta, ToolCall


def chat_completion(body: ChatBody, request_id: str, whole: WholeReply) -> ChatCompletion:
    choices = whole.choices()
    reply: ChatCompletion = {
        "id": f"chatcmpl-{request_id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": whole.model,
        "choices": [_whole_choice(body, choice) for choice in choices],
        "usage": token_usage(whole.usage),
    }
    if body.prompt_logprobs is not None:
        reply["prompt_logprobs"] = prompt_logprobs(choices[0].prompt, body.prompt_logprobs)
    return reply


def _whole_choice(body: ChatBody, choice: Delta) -> ChatChoice:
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
        message["prompt_token_ids"] = list(choice.prompt.token_ids)
        message["completion_token_ids"] = list(choice.token_ids)
    return {
        "index": choice.index,
        "message": message,
        "logprobs": _logprobs(choice) if body.logprobs else None,
        "finish_reason": FINISH_NAMES.get(choice.finish_reason),
        "stop_reason": stop_reason(choice),
    }


def _logprobs(delta: Delta) -> ChatLogprobs:
    return {"content": token_logprobs(delta.logprobs), "refusal": None}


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
        self._parts: defaultdict[int, PartNumbering] = defaultdict(PartNumbering)

    def opening(self, index: int, *, silent: bool) -> ChatChunkChoice:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def choice(self, delta: Delta) -> ChatChunkChoice:
        choice: ChatChunkChoice = {
            "index": delta.index,
            "delta": self._message(delta),
            "logprobs": _logprobs(delta) if delta.logprobs else None,
            "finish_reason": FINISH_NAMES.get(delta.finish_reason),
        }
        if delta.finish_reason:
            choice["stop_reason"] = stop_reason(delta)
        if self._body.prompt_logprobs is not None and delta.index == 0 and delta.HasField("prompt"):
            choice["prompt_logprobs"] = prompt_logprobs(delta.prompt, self._body.prompt_logprobs)
        return choice

    def _message(self, delta: Delta) -> ReplyMessage:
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
            if delta.HasField("prompt"):
                message["prompt_token_ids"] = list(delta.prompt.token_ids)
            message["completion_token_ids"] = list(delta.token_ids)
        return message
