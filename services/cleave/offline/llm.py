"""`cleave.LLM`: runs a model in this process, on whole batches of prompts."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from cleave.errors import CleaveError
from cleave.gateway.http.replies.whole import WholeReply
from cleave.offline.params import SamplingParams
from cleave.offline.pipeline import Pipeline, offline_settings
from cleave.offline.requests import (
    ChatOptions,
    Json,
    Messages,
    Prompt,
    chat_request,
    completion_request,
    each_conversation,
    each_params,
    each_prompt,
    embedding_request,
)
from cleave.offline.results import EmbeddingOutput, RequestOutput, request_output
from cleave.preprocessor.core import Preparation
from cleave.v1.inference_pb2 import Delta, GenerateResponse, Request


class LLM:
    """Gives the tokens that a cluster with the same settings would. `settings` are `cleave serve`'s flags."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._pipeline = Pipeline(offline_settings({"model": os.fspath(model), **settings}))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Carries on each prompt, given as text or token ids. The results are in the prompts' order."""
        each = each_prompt(prompts)
        pairs = zip(each, each_params(sampling_params, len(each)), strict=True)
        return self._run(len(each), (completion_request(prompt, params) for prompt, params in pairs), progress)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json | None = None,
        parallel_tool_calls: bool | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Json | None = None,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them. Messages and tools take OpenAI's form."""
        options = ChatOptions(
            tools, tool_choice, parallel_tool_calls, add_generation_prompt, continue_final_message, chat_template_kwargs
        )
        each = each_conversation(messages)
        pairs = zip(each, each_params(sampling_params, len(each)), strict=True)
        return self._run(len(each), (chat_request(chat, params, options) for chat, params in pairs), progress)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        progress: bool = True,
    ) -> list[EmbeddingOutput]:
        """Pools each prompt into one vector, as the model's own pooling settings say."""
        each = each_prompt(prompts)
        requests = (embedding_request(prompt, dimensions, normalize, truncate_prompt_tokens) for prompt in each)
        _, preparations = self._prepare(len(each), requests, pooling=True)
        results: list[EmbeddingOutput] = []
        with _progress_bar("Embedding", len(each), progress) as show:
            for at in range(0, len(each), self._pipeline.batch_size):
                results += self._pipeline.embed(preparations[at : at + self._pipeline.batch_size]).result()
                show(len(results), sum(len(result.prompt_token_ids) for result in results[at:]))
        return results

    def close(self) -> None:
        """Frees the model and its KV pool."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self, count: int, requests: Iterator[Request], *, pooling: bool
    ) -> tuple[list[Request], list[Preparation]]:
        """Checks every prompt before any is run, so that a bad one wastes no work."""
        checked, preparations = [], []
        try:
            for request in requests:
                preparations.append(self._pipeline.prepare(request, pooling=pooling))
                checked.append(request)
        except CleaveError as error:
            if count > 1:
                error.add_note(f"This is about the prompt at index {len(checked)}.")
            raise
        return checked, preparations

    def _run(self, count: int, unchecked: Iterator[Request], progress: bool) -> list[RequestOutput]:
        requests, preparations = self._prepare(count, unchecked, pooling=False)
        events: SimpleQueue[tuple[int, Delta | CleaveError]] = SimpleQueue()
        unfinished = [preparation.jobs[0].sampling.n for preparation in preparations]
        replies: defaultdict[int, WholeReply] = defaultdict(WholeReply)
        results: dict[int, RequestOutput] = {}
        with (
            _progress_bar("Generating", count, progress) as show,
            self._pipeline.running(preparations, lambda place, event: events.put((place, event))),
        ):
            while len(results) < count:
                place, event = events.get()
                if isinstance(event, CleaveError):
                    raise event
                replies[place].add(GenerateResponse(deltas=[event]))
                unfinished[place] -= bool(event.finish_reason)
                if not unfinished[place]:
                    whole = replies.pop(place).choices()
                    results[place] = request_output(requests[place], whole[0].prompt, whole, finished=True)
                show(len(results), len(event.token_ids))
        return [results[place] for place in range(count)]


@contextmanager
def _progress_bar(title: str, prompts: int, wanted: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the prompts done in all, and the tokens since its last call."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[tokens]:,} tokens")
    shown = wanted and (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, disable=not shown, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=prompts, tokens=0)
        total_tokens = 0

        def show(done: int, tokens: int) -> None:
            nonlocal total_tokens
            total_tokens += tokens
            bar.update(task, completed=done, tokens=total_tokens)

        yield show
