"""Turns the offline API's arguments into typed requests, by way of the HTTP API's own bodies."""

import secrets
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import fields
from numbers import Integral
from typing import Any, NamedTuple

from cleave.errors import InvalidRequest
from cleave.offline.params import SamplingParams
from cleave.protocol.chat.body import ChatBody
from cleave.protocol.completions.body import CompletionBody
from cleave.protocol.pooling.body import EmbeddingBody
from cleave.protocol.pooling.scoring import ClassifyBody, ScoreBody
from cleave.v1.inference_pb2 import Request

Prompt = str | Sequence[int]
Texts = str | Sequence[str]
Messages = Sequence[Mapping[str, Any]]
Json = Mapping[str, Any]


class ChatOptions(NamedTuple):
    """Named as in a request's body."""

    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None


class ScoreOptions(NamedTuple):
    """Named as in a request's body."""

    instruction: str | None
    use_activation: bool | None
    truncate_prompt_tokens: int | None
    max_tokens_per_doc: int | None


def each_pair(queries: Texts, documents: Texts) -> list[tuple[str, str]]:
    first, second = (_each(texts, element=Integral) for texts in (queries, documents))
    if len(first) not in (1, len(second)):
        raise InvalidRequest(
            f"`text_1` must be one text, or one for each of `text_2`: there are {len(first)} for {len(second)}.",
            param="text_1",
        )
    return list(zip(first * len(second) if len(first) == 1 else first, second, strict=True))


def each_prompt(prompts: Prompt | Iterable[Prompt]) -> list[Prompt]:
    return _each(prompts, element=Integral)


def each_conversation(messages: Messages | Iterable[Messages]) -> list[Messages]:
    return _each(messages, element=Mapping)


def _each(given: object, element: type) -> list[Any]:
    """One input or several, as a list. What is neither counts as one, for its request to refuse by name."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    if items and isinstance(items[0], element):
        return [given if isinstance(given, Sized) else items]
    return items


def each_params(params: SamplingParams | Sequence[SamplingParams] | None, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not (isinstance(params, Sequence) and all(isinstance(each, SamplingParams) for each in params)):
        raise InvalidRequest("`sampling_params` must be a SamplingParams or a list of them.", param="sampling_params")
    if len(params) != count:
        raise InvalidRequest(f"There are {count} prompts but {len(params)} sampling_params.", param="sampling_params")
    return params


def completion_request(prompt: Prompt, params: SamplingParams) -> Request:
    return _only_prompt(CompletionBody.parse({**_fields(params), "prompt": _plain(prompt)}).to_request())


def chat_request(messages: Messages, params: SamplingParams, options: ChatOptions) -> Request:
    logprobs = {"logprobs": params.logprobs is not None, "top_logprobs": params.logprobs}
    return ChatBody.parse({**_fields(params), **logprobs, **options._asdict(), "messages": messages}).to_request()


def embedding_request(prompt: Prompt, dimensions: int | None, normalize: bool | None, truncate: int | None) -> Request:
    body = {"input": _plain(prompt), "dimensions": dimensions, "normalize": normalize}
    return _only_prompt(EmbeddingBody.parse({**body, "truncate_prompt_tokens": truncate}).to_request())


def score_request(pair: tuple[str, str], options: ScoreOptions) -> Request:
    return ScoreBody.parse({"text_1": [pair[0]], "text_2": [pair[1]], **options._asdict()}).to_request()


def classify_request(prompt: Prompt, use_activation: bool | None, truncate: int | None) -> Request:
    body = {"input": _plain(prompt), "use_activation": use_activation, "truncate_prompt_tokens": truncate}
    return _only_prompt(ClassifyBody.parse(body).to_request())


def _fields(params: SamplingParams) -> dict[str, Any]:
    body = {field.name: getattr(params, field.name) for field in fields(params)}
    return {**body, "seed": secrets.randbits(63) if params.seed is None else params.seed, "return_token_ids": True}


def _plain(prompt: Prompt) -> object:
    """Token ids often come as a numpy array."""
    if isinstance(prompt, bytes):
        raise InvalidRequest("A prompt is text or token ids, not bytes.", param="prompt")
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def _only_prompt(request: Request) -> Request:
    if len(request.prompts) != 1:
        raise InvalidRequest("A prompt is a string, or a list of at least one token id.", param="prompt")
    return request
