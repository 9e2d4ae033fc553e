"""Replies to POST /v1/completions."""

import time
from collections import defaultdict

from cleave.gateway.http.bodies.completions import CompletionBody
from cleave.gateway.http.replies.choices import (
    FINISH_NAMES,
    ChoiceStream,
    PartNumbering,
    reply_part,
    stop_reason,
    token_usage,
)
from cleave.gateway.http.replies.logprobs import TextScores, prompt_logprobs
from cleave.gateway.http.replies.shapes import ReplyPart, TextChoice, TextCompletion
from cleave.gateway.http.replies.whole import WholeReply
from cleave.v1.inference_pb2 import Delta


def text_completion(body: CompletionBody, request_id: str, whole: WholeReply) -> TextCompletion:
    return {
        "id": f"cmpl-{request_id}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": whole.model,
        "choices": [
            _choice(body, choice, TextScores(body.logprobs or 0), [reply_part(part) for part in choice.parts])
            for choice in whole.choices()
        ],
        "usage": token_usage(whole.usage),
    }


def _choice(body: CompletionBody, delta: Delta, scores: TextScores, parts: list[ReplyPart]) -> TextChoice:
    first = delta.HasField("prompt")
    echoed = delta.prompt if first and body.echo else None
    choice: TextChoice = {
        "index": delta.index,
        "text": delta.text if echoed is None else echoed.text + delta.text,
        "logprobs": None if body.logprobs is None else scores.render(delta.logprobs, echoed),
        "finish_reason": FINISH_NAMES.get(delta.finish_reason),
    }
    if delta.finish_reason:
        choice["stop_reason"] = stop_reason(delta)
    if delta.reasoning:
        choice["reasoning_content"] = delta.reasoning
    if parts:
        choice["multimodal_content"] = parts
    if first and body.prompt_logprobs is not None:
        choice["prompt_logprobs"] = prompt_logprobs(delta.prompt, body.prompt_logprobs)
    if body.return_token_ids:
        if first:
            choice["prompt_token_ids"] = list(delta.prompt.token_ids)
        choice["completion_token_ids"] = list(delta.token_ids)
    return choice


class CompletionStream(ChoiceStream):
    kind = "text_completion"
    text_frame = b'{"index":%d,"text":', b',"logprobs":null,"finish_reason":null}'

    def __init__(self, body: CompletionBody, request_id: str) -> None:
        super().__init__(body, f"cmpl-{request_id}", logprobs=body.logprobs is not None)
        self._body = body
        self._scores: defaultdict[int, TextScores] = defaultdict(lambda: TextScores(body.logprobs or 0))
        self._parts: defaultdict[int, PartNumbering] = defaultdict(PartNumbering)

    def opening(self, index: int, *, silent: bool) -> TextChoice | None:
        return {"index": index, "text": "", "logprobs": None, "finish_reason": None} if silent else None

    def choice(self, delta: Delta) -> TextChoice:
        return _choice(self._body, delta, self._scores[delta.index], self._parts[delta.index].render(delta.parts))
