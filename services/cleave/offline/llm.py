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
from cleave.offline.adapters import AskedAdapters
from cleave.offline.batch import about_prompt
from cleave.offline.params import SamplingParams
from cleave.offline.pipeline import WHOLE_CALL, Pipeline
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
    each_conversation,
    each_pair,
    each_params,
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
from cleave.protocol.replies.whole import WholeReply
from cleave.v1.inference_pb2 import Delta, Embedding, GenerateResponse, Request

Given = TypeVar("Given")
Output = TypeVar("Output")


class LLM:
    """Gives the tokens that a cluster with the same settings would. `settings` are `cleave serve`'s flags."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._pipeline = Pipeline(offline_settings({"model": os.fspath(model), **settings}))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: AskedAdapters = None,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Carries on each prompt, given as text or token ids. The results are in the prompts' order."""
        each = each_prompt(prompts)
        return self._run(each, sampling_params, completion_request, lora_request, progress)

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
        lora_request: AskedAdapters = None,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them. Messages and tools take OpenAI's form."""
        options = ChatOptions(
            tools, tool_choice, parallel_tool_calls, add_generation_prompt, continue_final_message, chat_template_kwargs
        )
        return self._run(
            each_conversation(messages), sampling_params, partial(chat_request, options=options), lora_request, progress
        )

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: AskedAdapters = None,
        progress: bool = True,
    ) -> list[EmbeddingOutput]:
        """Pools each prompt into one vector, as the model's own pooling settings say."""
        request = partial(
            embedding_request, dimensions=dimensions, normalize=normalize, truncate=truncate_prompt_tokens
        )
        return self._pool(each_prompt(prompts), request, embedding_output, lora_request, progress)

    def score(
        self,
        text_1: Texts,
        text_2: Texts,
        *,
        instruction: str | None = None,
        use_activation: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        max_tokens_per_doc: int | None = None,
        lora_request: AskedAdapters = None,
        progress: bool = True,
    ) -> list[ScoringOutput]:
        """Has a reranker score each of `text_2` as a document, against one query or against one for each."""
        options = ScoreOptions(instruction, use_activation, truncate_prompt_tokens, max_tokens_per_doc)
        return self._pool(
            each_pair(text_1, text_2), partial(score_request, options=options), scoring_output, lora_request, progress
        )

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_activation: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: AskedAdapters = None,
        progress: bool = True,
    ) -> list[ClassificationOutput]:
        """Gives a classifier's probabilities for each prompt."""
        request = partial(classify_request, use_activation=use_activation, truncate=truncate_prompt_tokens)
        return self._pool(each_prompt(prompts), request, classification_output, lora_request, progress)

    def close(self) -> None:
        """Frees the model and its KV pool."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(
        self,
        prompts: Sequence[Given],
        to_request: Callable[[Given], Request],
        to_output: Callable[[list[int], Embedding], Output],
        lora_request: AskedAdapters,
        progress: bool,
    ) -> list[Output]:
        batch, size = self._pipeline.batch(lora_request, len(prompts)), self._pipeline.batch_size
        batch.add_pooled(map(to_request, prompts), len(prompts))
        results: list[Output] = []
        with _progress_bar("Pooling", len(prompts), progress) as show:
            for at in range(0, len(prompts), size):
                tasks = batch.tasks[at : at + size]
                token_ids = [task.token_ids for task in tasks]
                results += map(to_output, token_ids, self._pipeline.pool(tasks).result())
                show(len(results), sum(map(len, token_ids)))
        return results

    def _run(
        self,
        prompts: Sequence[Given],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        to_request: Callable[[Given, SamplingParams], Request],
        lora_request: AskedAdapters,
        progress: bool,
    ) -> list[RequestOutput]:
        count = len(prompts)
        pairs = zip(prompts, each_params(sampling_params, count), strict=True)
        batch = self._pipeline.batch(lora_request, count)
        with batch.checking(count):  # all before any is run, so that a bad one wastes no work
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
                    if place == WHOLE_CALL:
                        raise event
                    raise about_prompt(event, place, count) from event.__cause__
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
