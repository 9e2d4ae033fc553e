"""Chooses each next token of a choice, and says when the choice is finished."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from llguidance import LLMatcher

from cleave.engine.sampling.adjustments import Adjustment, adjustments_for
from cleave.engine.sampling.draw import draw, uniforms
from cleave.engine.sampling.grammar import AnswerAfterThought, AnswerGrammar, Grammars
from cleave.engine.sampling.processors import GuardedProcessor, load_processors
from cleave.engine.sampling.scores import score
from cleave.errors import CleaveError, InvalidRequest
from cleave.ops.base import Floats
from cleave.reasoning.tracker import ThoughtTracker
from cleave.settings import Settings
from cleave.v1.decode_pb2 import Scores
from cleave.v1.inference_pb2 import LENGTH, STOP, UNFINISHED, FinishReason
from cleave.v1.job_pb2 import Choice, Job
from cleave.v1.plan_pb2 import Plan

if TYPE_CHECKING:
    from cleave.text.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-5
_HOTTEST = 1e30  # its reciprocal is still a float32 above 0


class Sampled(NamedTuple):
    token_id: int
    scores: Scores | None
    finish_reason: FinishReason.ValueType
    # Send it together with the next token. It is part of a closing marker that stands for an end token, and a replay
    # that stopped here could not tell it from a free token.
    held: bool = False


class Sampler:
    """What all of a worker's choices share. Use it from one thread; `on_ready` is called from another."""

    def __init__(self, settings: Settings, tokenizer: "Tokenizer") -> None:
        self.on_ready: Callable[[], None] = lambda: None
        self.token_bytes: Sequence[bytes] = tokenizer.token_bytes
        self.raw_logprobs = settings.logprobs_mode == "raw_logprobs"
        self.processors = load_processors(settings.logits_processors)
        self.grammars = Grammars(tokenizer, lambda: self.on_ready())

    def open(self, job: Job, plan: Plan | None, choice: Choice) -> "SamplerState":
        return SamplerState(self, job, plan, choice)

    def close(self) -> None:
        self.grammars.close()


class SamplerState:
    """One choice. Its state is a function of the job and the tokens so far, so a replay carries on exactly."""

    def __init__(self, sampler: Sampler, job: Job, plan: Plan | None, choice: Choice) -> None:
        self._sampler = sampler
        self._job = job
        self._plan = plan
        self._choice = choice
        self._sampling = sampling = job.sampling
        self._top_logprobs = job.reporting.logprobs if job.reporting.HasField("logprobs") else None
        self._response_max_tokens = job.response_max_tokens if job.HasField("response_max_tokens") else None
        self._end_ids = list(job.end_token_ids)
        self._ending_ids = [*self._end_ids, *sampling.stop_token_ids]
        # A finished grammar allows nothing but an end token, which must then end the reply.
        self._stop_ids = set(sampling.stop_token_ids if sampling.ignore_eos and not job.grammar else self._ending_ids)
        self._answer_must_follow = plan is not None and (plan.HasField("free_tokens") or plan.constrained)
        self._tracker = ThoughtTracker(plan, sampler.token_bytes) if plan is not None else None
        self._grammar: Future[LLMatcher] | None = sampler.grammars.compile(job.grammar) if job.grammar else None
        self._adjustments: list[Adjustment] = []
        self._closing: deque[int] = deque()  # the rest of a marker that stands for an end token
        self._generated = 0
        self._replayed = False

    @property
    def ready(self) -> bool:
        """False while its grammar compiles."""
        return self._grammar is None or self._grammar.done()

    def sample(self, logits: Floats) -> Sampled:
        """Chooses the next token and moves past it. May overwrite `logits`, which are [vocab]."""
        if not self._replayed:
            self._replay(len(logits))
        raw = logits.copy() if self._top_logprobs is not None and self._sampler.raw_logprobs else None

        token_id = self._forced()
        forced = token_id is not None
        if token_id is None:
            token_id = self._choose(logits)
            if self._answer_must_follow and self._tracker and self._tracker.thinking and token_id in self._end_ids:
                self._closing.extend(self._tracker.closing_tokens())
                token_id, forced = self._closing.popleft(), True

        scores = None
        if self._top_logprobs is not None:
            if forced:
                logits.fill(-np.inf)
                logits[token_id] = 0
            scores = score(logits if raw is None else raw, token_id, self._top_logprobs)
        self._observe(token_id)
        finish_reason = self._finish_reason(token_id, forced)
        return Sampled(token_id, scores, finish_reason, held=bool(self._closing) and finish_reason == UNFINISHED)

    def _replay(self, vocab_size: int) -> None:
        """Waits for the first logits: by then the grammar is compiled, and a choice still in the queue stays small."""
        self._replayed = True
        self._adjustments += [GuardedProcessor(kind, self._job) for kind in self._sampler.processors]
        self._adjustments += adjustments_for(self._job, vocab_size)
        if self._grammar is not None:
            start = self._grammar.result()
            if self._plan is not None and self._tracker is not None:
                marker_tokens = self._sampler.grammars.marker_tokens(self._plan)
                self._adjustments.append(AnswerAfterThought(start, self._end_ids, self._tracker, marker_tokens))
            else:
                self._adjustments.append(AnswerGrammar(start, self._end_ids))
        for token_id in self._choice.token_ids:
            self._observe(token_id)

    def _forced(self) -> int | None:
        if self._closing:
            return self._closing.popleft()
        return self._tracker.forced if self._tracker else None

    def _choose(self, logits: Floats) -> int:
        """Leaves `logits` as they are after penalties and temperature."""
        sampling = self._sampling
        for adjustment in self._adjustments:
            adjustment.apply(logits)
        if self._generated < sampling.min_tokens:
            _put_off(logits, self._ending_ids)
        elif sampling.ignore_eos and self._grammar is not None:
            _put_off(logits, self._end_ids)

        best = int(logits.argmax())  # of NaNs, the first
        peak = float(logits[best])
        if peak == -np.inf:
            raise InvalidRequest(
                "No token can come next: bad_words, the output format and logits processors ban them all between them.",
                param="bad_words" if self._job.banned else "",
            )
        if not peak < np.inf:
            raise CleaveError("The logits hold NaN or infinity: the model or a logits processor is at fault.")
        if sampling.temperature < _GREEDY_BELOW:
            return best

        logits -= peak
        if sampling.temperature != 1:
            with np.errstate(over="ignore"):
                logits *= 1 / min(sampling.temperature, _HOTTEST)
        randomness = uniforms(sampling.seed, self._choice.index, self._generated)
        return draw(logits, randomness, top_k=sampling.top_k, top_p=sampling.top_p, min_p=sampling.min_p)

    def _observe(self, token_id: int) -> None:
        self._generated += 1
        if self._tracker:
            self._tracker.feed(token_id)
        for adjustment in self._adjustments:
            adjustment.observe(token_id)

    def _finish_reason(self, token_id: int, forced: bool) -> FinishReason.ValueType:
        tracker = self._tracker
        thinking = tracker is not None and tracker.thinking
        # Nothing but max_tokens cuts a forced sentence short.
        if token_id in self._stop_ids and not (forced and thinking):
            return STOP
        if self._generated >= self._sampling.max_tokens:
            return LENGTH
        if self._response_max_tokens is None or thinking or (tracker and tracker.may_open_first):
            return UNFINISHED
        answer_tokens = tracker.answer_tokens if tracker else self._generated
        return LENGTH if answer_tokens >= self._response_max_tokens else UNFINISHED


def _put_off(logits: Floats, ending_ids: list[int]) -> None:
    """Bans the tokens that would end the reply, unless nothing else is left, as when a grammar is finished."""
    kept = logits[ending_ids]
    logits[ending_ids] = -np.inf
    if logits.max() == -np.inf:
        logits[ending_ids] = kept
