"""`cleave.AsyncLLM`: runs a model in this process, and streams to concurrent asyncio tasks."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from cleave.errors import CleaveError
from cleave.offline.params import SamplingParams
from cleave.offline.pipeline import Pipeline, offline_settings
from cleave.offline.requests import (
    ChatOptions,
    Json,
    Messages,
    Prompt,
    chat_request,
    completion_request,
    each_prompt,
    embedding_request,
)
from cleave.offline.results import EmbeddingOutput, RequestOutput, request_output
from cleave.protocol.replies.reports import ReportsFirst
from cleave.v1.inference_pb2 import Delta, PromptReport, Request


class AsyncLLM:
    """Streams that run at the same time share the engine's batches. Closing or cancelling one stops its work.

    Making it blocks while the model loads. `settings` are `cleave serve`'s flags.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._pipeline = Pipeline(offline_settings({"model": os.fspath(model), **settings}))

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Carries on one prompt. Each output holds what is new since the last."""
        return self._stream(prompt, completion_request(prompt, sampling_params or SamplingParams()))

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
    ) -> AsyncGenerator[RequestOutput, None]:
        """Answers one conversation. Each output holds what is new since the last."""
        options = ChatOptions(
            tools, tool_choice, parallel_tool_calls, add_generation_prompt, continue_final_message, chat_template_kwargs
        )
        return self._stream(messages, chat_request(messages, sampling_params or SamplingParams(), options))

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EmbeddingOutput]:
        """Pools each prompt into one vector, as the model's own pooling settings say."""
        requests = (
            embedding_request(prompt, dimensions, normalize, truncate_prompt_tokens) for prompt in each_prompt(prompts)
        )
        batch, size = self._pipeline.batch(), self._pipeline.batch_size

        def prepare() -> None:
            for request in requests:
                batch.add(request, pooling=True)

        await asyncio.to_thread(prepare)
        results: list[EmbeddingOutput] = []
        for at in range(0, len(batch.tasks), size):
            results += await asyncio.wrap_future(self._pipeline.embed(batch.tasks[at : at + size]))
        return results

    async def close(self) -> None:
        """Frees the model and its KV pool. Unfinished streams end with an error."""
        await asyncio.to_thread(self._pipeline.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _stream(self, given: object, request: Request) -> AsyncGenerator[RequestOutput, None]:
        batch = self._pipeline.batch()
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
