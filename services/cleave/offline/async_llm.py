"""`cleave.AsyncLLM`: runs a model in this process, and streams to concurrent asyncio tasks."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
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
        return self._stream(completion_request(prompt, sampling_params or SamplingParams()))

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
        return self._stream(chat_request(messages, sampling_params or SamplingParams(), options))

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
        preparations = await asyncio.to_thread(
            lambda: [self._pipeline.prepare(request, pooling=True) for request in requests]
        )
        results: list[EmbeddingOutput] = []
        for at in range(0, len(preparations), self._pipeline.batch_size):
            batch = preparations[at : at + self._pipeline.batch_size]
            results += await asyncio.wrap_future(self._pipeline.embed(batch))
        return results

    async def close(self) -> None:
        """Frees the model and its KV pool. Unfinished streams end with an error."""
        await asyncio.to_thread(self._pipeline.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _stream(self, request: Request) -> AsyncGenerator[RequestOutput, None]:
        preparation = await asyncio.to_thread(self._pipeline.prepare, request)
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Delta | CleaveError] = asyncio.Queue()

        def listen(_: int, event: Delta | CleaveError) -> None:
            with suppress(RuntimeError):  # the loop has closed, and this stream's cancellation is on its way
                loop.call_soon_threadsafe(events.put_nowait, event)

        unfinished, first = preparation.jobs[0].sampling.n, True
        with self._pipeline.running([preparation], listen):
            while unfinished:
                event = await events.get()
                if isinstance(event, CleaveError):
                    raise event
                unfinished -= bool(event.finish_reason)
                prompt, first = event.prompt if first else PromptReport(), False
                yield request_output(request, prompt, [event], finished=not unfinished)
