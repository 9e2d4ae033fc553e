"""Replies to POST /v1/completions."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from cleave.protocol.completions.body import CompletionBody
from cleave.protocol.replies.choices import FINISH_NAMES, ChoiceStream, reply_part, stop_reason, token_usage
from cleave.protocol.replies.logprobs import RenderedPrompt, TextScores
from cleave.protocol.replies.pieces import one_by_one
from cleave.protocol.replies.shapes import (
    FinishName,
    PromptLogprobs,
    ReplyPart,
    TextLogprobs,
    TokenUsage,
)
from cleave.protocol.replies.whole import WholeReply
from cleave.v1.inference_pb2 import Delta, Logprob


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishName | None
    stop_reason: NotRequired[str | int | None]
    reasoning_content: NotRequired[str]
    multimodal_content: NotRequired[list[ReplyPart]]
    prompt_logprobs: NotRequired[PromptLogprobs]
    prompt_token_ids: NotRequired[list[int]]
    completion_token_ids: NotRequired[list[int]]


class TextCompletion(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[TextChoice]
    usage: TokenUsage


def text_completion(body: CompletionBody, request_id: str, whole: WholeReply) -> TextCompletion:
    return {
        "id": f"cmpl-{request_id}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": whole.model,
        "system_fingerprint": whole.fingerprint,
        "choices": one_by_one(_whole_choices(body, whole)),
        "usage": token_usage(whole.usage),
    }


def _whole_choices(body: CompletionBody, whole: WholeReply) -> Iterator[TextChoice]:
    prompt = None
    for choice in whole.choices():
        total = choice.total()
        if body.reports_prompt and not total.index % (body.n or 1):
            prompt = RenderedPrompt(body, body.logprobs, whole.report(total.index))
        parts = [reply_part(part) for part in total.parts]
        yield _choice(body, total, choice.logprobs, prompt, TextScores(body.logprobs or 0), parts)


def _choice(
    body: CompletionBody,
    delta: Delta,
    logprobs: Iterable[Logprob],
    prompt: RenderedPrompt | None,
    scores: TextScores,
    parts: list[ReplyPart],
) -> TextChoice:
    echoed = prompt if body.echo else None
    choice: TextChoice = {
        "index": delta.index,
        "text": delta.text if echoed is None else echoed.text + delta.text,
        "logprobs": None if body.logprobs is None else scores.render(logprobs, echoed),
        "finish_reason": FINISH_NAMES.get(delta.finish_reason),
    }
    if delta.finish_reason:
        choice["stop_reason"] = stop_reason(delta)
    if delta.reasoning:
        choice["reasoning_content"] = delta.reasoning
    if parts:
        choice["multimodal_content"] = parts
    if prompt is not None and body.prompt_logprobs is not None:
        choice["prompt_logprobs"] = prompt.logprobs()
    if body.return_token_ids:
        if prompt is not None:
            choice["prompt_token_ids"] = prompt.token_ids()
        choice["completion_token_ids"] = list(delta.token_ids)
    return choice


class CompletionStream(ChoiceStream):
    kind = "text_completion"
    text_frame = b'{"index":%d,"text":', b',"logprobs":null,"finish_reason":null}'

    def __init__(self, body: CompletionBody, request_id: str) -> None:
        super().__init__(body, f"cmpl-{request_id}", logprobs=body.logprobs is not None, scored=body.logprobs)
        self._body = body
        self._scores: defaultdict[int, TextScores] = defaultdict(lambda: TextScores(body.logprobs or 0))

    def opening(self, index: int, *, silent: bool) -> TextChoice | None:
        return {"index": index, "text": "", "logprobs": None, "finish_reason": None} if silent else None

    def choice(self, delta: Delta, prompt: RenderedPrompt | None) -> TextChoice:
        parts = self._parts[delta.index].render(delta.parts)
        return _choice(self._body, delta, delta.logprobs, prompt, self._scores[delta.index], parts)
