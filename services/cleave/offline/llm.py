"""`cleave.LLM`: runs a model in this process, on whole batches of prompts."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from cleave.errors import CleaveError
from cleave.offline.batch import TaskBatch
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
from cleave.protocol.replies.whole import WholeReply
from cleave.v1.inference_pb2 import Delta, GenerateResponse, Request

Given = TypeVar("Given")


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
        return self._run(each, sampling_params, completion_request, progress)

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
        return self._run(each_conversation(messages), sampling_params, partial(chat_request, options=options), progress)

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
        with self._checking(len(each)) as batch:
            for prompt in each:
                batch.add(embedding_request(prompt, dimensions, normalize, truncate_prompt_tokens), pooling=True)
        results: list[EmbeddingOutput] = []
        with _progress_bar("Embedding", len(each), progress) as show:
            for at in range(0, len(each), self._pipeline.batch_size):
                results += self._pipeline.embed(batch.tasks[at : at + self._pipeline.batch_size]).result()
                show(len(results), sum(len(result.prompt_token_ids) for result in results[at:]))
        return results

    def close(self) -> None:
        """Frees the model and its KV pool."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _checking(self, count: int) -> Iterator[TaskBatch]:
        """Every prompt is checked before any is run, so that a bad one wastes no work."""
        batch = self._pipeline.batch()
        try:
            yield batch
        except CleaveError as error:
            if count > 1:
                error.add_note(f"This is about the prompt at index {len(batch.tasks)}.")
            raise

    def _run(
        self,
        prompts: Sequence[Given],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        to_request: Callable[[Given, SamplingParams], Request],
        progress: bool,
    ) -> list[RequestOutput]:
        count = len(prompts)
        pairs = zip(prompts, each_params(sampling_params, count), strict=True)
        with self._checking(count) as batch:
            for prompt, params in pairs:
                batch.add_sampled(partial(to_request, prompt), params)
        events: SimpleQueue[tuple[int, Delta | CleaveError]] = SimpleQueue()
        unfinished = [task.n for task in batch.tasks]
        replies: defaultdict[int, WholeReply] = defaultdict(WholeReply)
        results: dict[int, RequestOutput] = {}
        with (
            _progress_bar("Generating", count, progress) as show,
            self._pipeline.running(batch.tasks, lambda place, event: events.put((place, event))),
        ):
            while len(results) < count:
                place, event = events.get()
                if isinstance(event, CleaveError):
                    raise event
                replies[place].add(GenerateResponse(deltas=[event]))
                unfinished[place] -= bool(event.finish_reason)
                if not unfinished[place]:
                    whole = replies.pop(place)
                    choices = (choice.with_logprobs() for choice in whole.choices())
                    results[place] = request_output(prompts[place], whole.report(0), choices, finished=True)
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
