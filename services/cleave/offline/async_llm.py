"""`cleave.AsyncLLM`: runs a model in this process, and streams to concurrent asyncio tasks."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

from cleave.errors import CleaveError
from cleave.offline.adapters import AskedAdapter, AskedAdapters
from cleave.offline.params import SamplingParams
from cleave.offline.pipeline import Pipeline
from cleave.offline.requests import (
    ChatOptions,
    Json,
    Messages,
    Prompt,
    ScoreOptions,
    Texts,
    chat_request,
    classify_request,
    completion_request,
    each_pair,
    each_prompt,
    embedding_request,
    score_request,
)
from cleave.offline.results import (
    ClassificationOutput,
    EmbeddingOutput,
    RequestOutput,
    ScoringOutput,
    classification_output,
    embedding_output,
    request_output,
    scoring_output,
)
from cleave.offline.settings import offline_settings
from cleave.protocol.replies.reports import ReportsFirst
from cleave.v1.inference_pb2 import Delta, Embedding, PromptReport, Request

Given = TypeVar("Given")
Output = TypeVar("Output")


class AsyncLLM:
    """Streams that run at the same time share the engine's batches. Closing or cancelling one stops its work.

    Making it blocks while the model loads. `settings` are `cleave serve`'s flags.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._pipeline = Pipeline(offline_settings({"model": os.fspath(model), **settings}))

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, lora_request: AskedAdapter = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Carries on one prompt. Each output holds what is new since the last."""
        return self._stream(prompt, completion_request(prompt, sampling_params or SamplingParams()), lora_request)

    def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json | None = None,
        parallel_tool_calls: bool | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Json | None = None,
        lora_request: AskedAdapter = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Answers one conversation. Each output holds what is new since the last."""
        options = ChatOptions(
            tools, tool_choice, parallel_tool_calls, add_generation_prompt, continue_final_message, chat_template_kwargs
        )
        return self._stream(
            messages, chat_request(messages, sampling_params or SamplingParams(), options), lora_request
        )

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: AskedAdapters = None,
    ) -> list[EmbeddingOutput]:
        """Pools each prompt into one vector, as the model's own pooling settings say."""
        request = partial(
            embedding_request, dimensions=dimensions, normalize=normalize, truncate=truncate_prompt_tokens
        )
        return await self._pool(each_prompt(prompts), request, embedding_output, lora_request)

    async def score(
        self,
        text_1: Texts,
        text_2: Texts,
        *,
        instruction: str | None = None,
        use_activation: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        max_tokens_per_doc: int | None = None,
        lora_request: AskedAdapters = None,
    ) -> list[ScoringOutput]:
        """Has a reranker score each of `text_2` as a document, against one query or against one for each."""
        options = ScoreOptions(instruction, use_activation, truncate_prompt_tokens, max_tokens_per_doc)
        return await self._pool(
            each_pair(text_1, text_2), partial(score_request, options=options), scoring_output, lora_request
        )

    async def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_activation: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: AskedAdapters = None,
    ) -> list[ClassificationOutput]:
        """Gives a classifier's probabilities for each prompt."""
        request = partial(classify_request, use_activation=use_activation, truncate=truncate_prompt_tokens)
        return await self._pool(each_prompt(prompts), request, classification_output, lora_request)

    async def close(self) -> None:
        """Frees the model and its KV pool. Unfinished streams end with an error."""
        await asyncio.to_thread(self._pipeline.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _pool(
        self,
        prompts: Sequence[Given],
        to_request: Callable[[Given], Request],
        to_output: Callable[[list[int], Embedding], Output],
        lora_request: AskedAdapters,
    ) -> list[Output]:
        batch = await asyncio.to_thread(self._pipeline.batch, lora_request, len(prompts))
        await asyncio.to_thread(batch.add_pooled, map(to_request, prompts), len(prompts))
        pooled = await self._pipeline.pooled(batch.tasks)
        return [to_output(task.token_ids, each) for task, each in zip(batch.tasks, pooled, strict=True)]

    async def _stream(
        self, given: object, request: Request, lora_request: AskedAdapter
    ) -> AsyncGenerator[RequestOutput, None]:
        batch = await asyncio.to_thread(self._pipeline.batch, lora_request, 1)
        await asyncio.to_thread(batch.add, request)
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Delta | CleaveError] = asyncio.Queue()

        def listen(_: int, event: Delta | CleaveError) -> None:
            with suppress(RuntimeError):  # the loop has closed, and this stream's cancellation is on its way
                loop.call_soon_threadsafe(events.put_nowait, event)

        unfinished = batch.tasks[0].n
        order = ReportsFirst(unfinished)
        with self._pipeline.running(batch.tasks, listen):
            while unfinished:
                event = await events.get()
                if isinstance(event, CleaveError):
                    raise event
                for delta in order.admit([event]):
                    unfinished -= bool(delta.finish_reason)
                    prompt = PromptReport() if delta.index else delta.prompt
                    output = partial(request_output, given, prompt, [delta], finished=not unfinished)
                    yield await asyncio.to_thread(output) if prompt.logprobs else output()
