"""Gives the rules for each next token of a choice, and says when the choice is finished."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from llguidance import LLMatcher

from cleave.engine.fingerprint import sampling_suffix
from cleave.engine.sampling.adjustments import Adjustment, adjustments_for
from cleave.engine.sampling.draw import uniforms
from cleave.engine.sampling.grammar import AnswerAfterReasoning, AnswerGrammar, GrammarCompiler
from cleave.engine.sampling.processors import GuardedProcessor, load_processors
from cleave.engine.sampling.reopening import HeadTokens, ReopeningBan
from cleave.engine.sampling.shared import SharedJobs, detached
from cleave.ops.sampling import Drawn, Rules
from cleave.reasoning.tracker import ReasoningTracker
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

    def __init__(self, settings: Settings, tokenizer: "Tokenizer", on_ready: Callable[[], None]) -> None:
        self.token_bytes: Sequence[bytes] = tokenizer.token_bytes
        self.raw_logprobs = settings.logprobs_mode == "raw_logprobs"
        self.processors = load_processors(settings.logits_processors)
        self.fingerprint_suffix = sampling_suffix(self.raw_logprobs, self.processors)
        self.grammars = GrammarCompiler(tokenizer, on_ready)
        self.head_tokens = HeadTokens(self.token_bytes)
        self.jobs = SharedJobs()

    def open(self, job: Job, plan: Plan | None, choice: Choice) -> "SamplerState":
        return SamplerState(self, job, plan, choice)


class SamplerState:
    """One choice. Its state is a function of the job and the tokens so far, so a replay carries on exactly."""

    def __init__(self, sampler: Sampler, job: Job, plan: Plan | None, choice: Choice) -> None:
        self._sampler = sampler
        # Nothing that was given is kept: the message that it came in may be megabytes, for each choice.
        self.shared = sampler.jobs.of(job)
        self._job = job = self.shared.job
        self._lists = self.shared.lists
        self._plan = plan = None if plan is None else detached(plan)
        self._choice = detached(choice)
        self._sampling = sampling = job.sampling
        self._response_max_tokens = job.response_max_tokens if job.HasField("response_max_tokens") else None
        self._end_ids = self._lists.end_ids
        # A finished grammar allows nothing but an end token, which must then end the reply.
        self._ignores_end = sampling.ignore_eos and not job.grammar
        self._answer_must_follow = plan is not None and (plan.HasField("free_tokens") or plan.constrained)
        self._tracker = ReasoningTracker(plan, sampler.token_bytes) if plan is not None else None
        self._grammar: Future[LLMatcher] | None = (
            sampler.grammars.compile(job.caller, job.grammar) if job.grammar else None
        )
        self._adjustments: list[Adjustment] = []
        self._closing: deque[int] = deque()  # the rest of a marker that stands for an end token
        self._rules = Rules(
            blamed="bad_words" if self._lists.bans else "",
            scale=1 / min(sampling.temperature, _HOTTEST) if sampling.temperature >= _GREEDY_BELOW else 0,
            min_p=sampling.min_p,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            top_logprobs=job.reporting.logprobs if job.reporting.HasField("logprobs") else None,
            raw_logprobs=sampler.raw_logprobs,
        )
        self._generated = 0
        self._replayed = False

    @property
    def ready(self) -> bool:
        """False while its grammar compiles."""
        return self._grammar is None or self._grammar.done()

    def rules(self, vocab_size: int) -> Rules:
        """For the next token, and good until the next call."""
        if not self._replayed:
            self._replay(vocab_size)
        rules, sampling, tracker = self._rules, self._sampling, self._tracker
        rules.forced = self._closing[0] if self._closing else tracker.forced if tracker else None
        if rules.forced is not None:
            return rules
        rules.processors = rules.banned = rules.put_off = rules.replaced = ()
        rules.allowed = None
        for adjustment in self._adjustments:
            adjustment.describe(rules)
        if self._generated < sampling.min_tokens:
            rules.put_off = self._lists.ending_ids
        elif self._grammar is not None and sampling.ignore_eos:
            rules.put_off = self._end_ids
        if rules.scale:
            rules.randomness = uniforms(sampling.seed, self._choice.index, self._generated)
        if self._answer_must_follow and tracker and tracker.thinking:
            rules.replaced, rules.replacement = self._end_ids, tracker.closing_tokens()[0]
        return rules

    def accept(self, drawn: Drawn) -> Sampled:
        """Moves past the token that its last rules gave."""
        token_id, scores, replaced = drawn
        if self._closing:
            self._closing.popleft()
        elif replaced and self._tracker:
            self._closing.extend(self._tracker.closing_tokens()[1:])
        self._observe(token_id)
        finish_reason = self._finish_reason(token_id, replaced or self._rules.forced is not None)
        return Sampled(token_id, scores, finish_reason, bool(self._closing) and finish_reason == UNFINISHED)

    def _replay(self, vocab_size: int) -> None:
        """Waits for the first logits: by then the grammar is compiled, and a choice still in the queue stays small."""
        self._replayed = True
        self._sampler.jobs.release()
        self._adjustments += [
            GuardedProcessor(kind, self._job, self.shared.token_ids) for kind in self._sampler.processors
        ]
        self._adjustments += adjustments_for(self._job, self._lists, vocab_size)
        if self._tracker and self._plan and self._plan.HasField("free_tokens"):
            self._adjustments.append(ReopeningBan(self._tracker, self._plan.marker_heads, self._sampler.head_tokens))
        if self._grammar is not None:
            start = self._grammar.result()
            if self._job.grammar_start:
                start = start.deep_copy()
                start.consume_tokens(list(self._job.grammar_start))
            if self._plan is not None and self._tracker is not None:
                marker_tokens = self._sampler.grammars.marker_tokens(self._plan)
                grammar = AnswerAfterReasoning(start, self._end_ids, self._tracker, marker_tokens, vocab_size)
                self._adjustments.append(grammar)
            else:
                self._adjustments.append(AnswerGrammar(start, self._end_ids))
        for token_id in self._choice.token_ids:
            self._observe(token_id)

    def _observe(self, token_id: int) -> None:
        self._generated += 1
        if self._tracker:
            self._tracker.feed(token_id)
        for adjustment in self._adjustments:
            adjustment.observe(token_id)

    def _finish_reason(self, token_id: int, forced: bool) -> FinishReason.ValueType:
        tracker = self._tracker
        thinking = tracker is not None and tracker.thinking
        stops = token_id in self._lists.stop_ids or (token_id in self._end_ids and not self._ignores_end)
        # Nothing but max_tokens cuts a forced sentence short.
        if stops and not (forced and thinking):
            return STOP
        if self._generated >= self._sampling.max_tokens:
            return LENGTH
        if self._response_max_tokens is None or thinking or (tracker and tracker.may_open_first):
            return UNFINISHED
        answer_tokens = tracker.answer_tokens if tracker else self._generated
        return LENGTH if answer_tokens >= self._response_max_tokens else UNFINISHED
