"""Jobs as a preprocessor would make them, and what came back for them."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from cleave.checkpoint.source import open_checkpoint
from cleave.engine.local import LocalEngine
from cleave.settings import Settings
from cleave.v1.decode_pb2 import DecodeStart
from cleave.v1.inference_pb2 import Reporting, Sampling
from cleave.v1.job_pb2 import Choice, Job


def tokens(count, seed=0):
    return np.random.default_rng([seed, count]).integers(20, 500, count).tolist()


def make_job(prompt, max_tokens=8, *, prompt_logprobs=None, sampling=None, **fields):
    defaults = {"n": 1, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
    return Job(
        token_ids=prompt,
        sampling=Sampling(**defaults | {"seed": 7, "max_tokens": max_tokens} | (sampling or {})),
        reporting=Reporting(logprobs=2, prompt_logprobs=prompt_logprobs),
        **fields,
    )


def make_start(job, stream=0, *, indices=(0,), replay=(), prefill=None):
    choices = [Choice(stream=stream + at, index=index, token_ids=replay) for at, index in enumerate(indices)]
    return DecodeStart(job=job, choices=choices, prefill=prefill)


@dataclass
class Result:
    """Two are equal when their tokens and every bit of their logprobs are."""

    token_ids: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    finish_reason: int = 0
    failure: object = None
    cached_tokens: int | None = field(default=None, compare=False)

    @property
    def ended(self):
        return bool(self.finish_reason or self.failure)


class Results(defaultdict):
    """By stream."""

    def __init__(self):
        super().__init__(Result)

    def take(self, outputs):
        for output in outputs:
            result = self[output.stream]
            assert not result.ended
            if output.HasField("prompt"):
                assert result.cached_tokens is None and not result.token_ids
                result.cached_tokens, result.prompt_scores = output.prompt.cached_tokens, list(output.prompt.scores)
            result.token_ids += output.token_ids
            result.scores += output.scores
            result.finish_reason = output.finish_reason
            result.failure = output.failure if output.HasField("failure") else None


def generate(engine, *starts, pixels=None):
    """Runs them together on a LocalEngine."""
    results = Results()
    for start in starts:
        engine.start(start, pixels or {})
    while engine.busy:
        results.take(engine.step())
    assert engine.engine.load().blocks_held == 0
    return results


def load(folder, **flags):
    settings = Settings(model=str(folder), threads=1, **flags)
    return LocalEngine(settings, open_checkpoint(settings, weights=True))
