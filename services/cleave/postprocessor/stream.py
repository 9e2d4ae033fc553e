"""One choice's reply, made token by token."""

from collections.abc import Container, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from cleave.formats.choice import REASONINGS
from cleave.formats.parser import Syntax
from cleave.postprocessor.answer import MarkedAnswer, answer_syntax
from cleave.postprocessor.detokenizer import Detokenizer
from cleave.postprocessor.logprobs import LogprobWriter
from cleave.postprocessor.overrun import Overrun, may_overrun
from cleave.postprocessor.stops import StopMatcher, Stops
from cleave.reasoning.plan import make_plan
from cleave.reasoning.tracker import Kind, Piece, ReasoningTracker
from cleave.v1.decode_pb2 import Output, PromptOutput
from cleave.v1.inference_pb2 import STOP, TOOL_CALLS, Delta, FinishReason
from cleave.v1.job_pb2 import Choice, Job

if TYPE_CHECKING:
    from cleave.text.tokenizer import Tokenizer

# Replayed tokens or logprobs in one step of `catch_up`.
_STEP = 128


class ReplyRules:
    """What the choices of a job have in common. `image_ids` is None unless replies come in parts."""

    def __init__(self, job: Job, tokenizer: "Tokenizer", image_ids: range | None) -> None:
        self.job = job
        self.tokenizer = tokenizer
        self.image_ids = image_ids
        self.plan = make_plan(job, tokenizer)
        self.syntax = answer_syntax(job)
        self.mute = _mute_ids(job, self.syntax, tokenizer)
        special = dict.fromkeys(found[0] for stop in job.sampling.stop for found in tokenizer.find_special(stop))
        self.stops = Stops(job.sampling.stop, [text for text in special if tokenizer.token_id(text) in self.mute])
        self.stand_ins = {tokenizer.token_id(text): each for text, each in self.stops.stand_ins.items()}


class ReplyStream:
    """What it has emitted depends on the tokens alone, not on how they were cut into outputs.

    So a new stream that replays `choice.token_ids`, and emits nothing for them, goes on where a lost one stopped.
    """

    def __init__(self, rules: ReplyRules, choice: Choice, first: Delta | None = None) -> None:
        """The first delta is written into `first`, for a caller that would otherwise have to copy a long report."""
        job, plan, tokenizer = rules.job, rules.plan, rules.tokenizer
        sampling, reporting = job.sampling, job.reporting
        self._job = job
        self._choice = choice
        self._index = job.prompt_index * max(sampling.n, 1) + choice.index
        self._token_bytes = tokenizer.token_bytes
        self._mute = rules.mute
        self._stand_ins = rules.stand_ins
        self._logprobs = LogprobWriter(tokenizer.token_bytes, reporting)
        self._scored = reporting.HasField("logprobs")
        # Whether `catch_up` may take long.
        self.behind = bool(choice.token_ids) or (choice.index == 0 and reporting.HasField("prompt_logprobs"))
        self._caught_up = False
        self._first: Delta | None = first or Delta()
        self._first.index = self._index
        self._until_armed = sampling.min_tokens

        self._strips_space = tokenizer.strips_leading_space
        strip = self._strips_space and not job.continues_text
        self._reasoning_text = Detokenizer(strip_leading_space=strip)
        self._answer_text = Detokenizer(strip_leading_space=strip)
        self._tracker = ReasoningTracker(plan, tokenizer.token_bytes) if plan else None
        self._overrun = Overrun(job, plan, choice, self._token_bytes) if plan and may_overrun(job, plan) else None
        self._stops = StopMatcher(rules.stops, include=reporting.include_stop_str_in_output)
        self._marked = None
        if plan or rules.syntax.markers:
            self._marked = MarkedAnswer(job, choice.index, self._stops, rules.syntax)
        self._answer = self._marked or self._stops

        self._image_ids = rules.image_ids
        self._image: list[int] = []

        # What the delta in the making has so far. `_parts` holds the text before each image, and that image.
        self._text = self._reasoning = ""
        self._parts: list[tuple[str, list[int]]] = []

    @property
    def reasoning_forced(self) -> bool:
        return self._tracker is not None and self._tracker.was_cut

    def catch_up(self, first: Output) -> Iterator[None]:
        """Does, in short steps, what comes before the first output is fed: the replay, or the prompt's report."""
        if self._choice.token_ids:
            yield from self._replay()
        else:
            yield from self._report_prompt(first.prompt)
        self._caught_up, self.behind = True, False

    def feed(self, output: Output) -> Delta:
        """Once a delta has a finish reason the stream is over, though decode may have run on."""
        if not self._caught_up:
            for _ in self.catch_up(output):
                pass
        delta, self._first = self._first or Delta(index=self._index), None
        if self._overrun:
            output = self._overrun.admit(output)

        marked, stops, finish = self._marked, self._stops, output.finish_reason
        token_ids = output.token_ids[:]
        ending = len(token_ids) - 1 if finish == STOP else -1
        for at, token_id in enumerate(token_ids):
            delta.token_ids.append(token_id)
            if self._scored:
                self._logprobs.append(delta.logprobs, token_id, output.scores[at])
            if at == ending:
                self._take_last(token_id, delta)
            else:
                self._take(token_id, token_id in self._mute)
            if stops.found or (marked and marked.over):
                finish = STOP
                break
        if finish:
            self._finish(finish, delta)

        if self._image_ids is not None:
            self._write_parts(delta)
        if self._text:
            delta.text, self._text = self._text, ""
        if self._reasoning:
            delta.reasoning, self._reasoning = self._reasoning, ""
        if marked and marked.calls:
            delta.tool_calls.extend(marked.calls)
            marked.calls.clear()
        return delta

    def _take(self, token_id: int, mute: bool) -> None:
        if self._until_armed >= 0:
            self._stops.armed = not self._until_armed
            self._until_armed -= 1
        if self._image_ids is not None:
            if token_id in self._image_ids:
                self._take_image(token_id)
                return
            self._end_image()
        if self._tracker:
            self._sort(self._tracker.feed(token_id, mute=mute))
        elif not mute:
            self._text += self._answer.add(self._answer_text.add(self._token_bytes[token_id]))
        if token_id in self._stand_ins and not (self._stops.found or (self._tracker and self._tracker.thinking)):
            self._text += self._answer.add(self._stand_ins[token_id])

    def _take_last(self, token_id: int, delta: Delta) -> None:
        """Takes the end token or stop token that decode stopped at."""
        if self._job.reporting.include_stop_str_in_output:
            self._take(token_id, token_id in self._mute)
        elif self._tracker:
            # It is counted like any other, but is no part of a marker or a text.
            self._sort(self._tracker.flush())
            self._tracker.feed(token_id)
            self._tracker.flush()
        if token_id in self._job.sampling.stop_token_ids:
            delta.stop_token_id = token_id

    def _sort(self, pieces: Sequence[Piece]) -> None:
        assert self._marked
        for kind, data in pieces:
            if self._stops.found or self._marked.over:
                return
            if kind is Kind.ANSWER:
                self._text += self._marked.add(self._answer_text.add(data))
            elif kind is Kind.REASONING:
                self._reasoning += self._reasoning_text.add(data)
            else:
                self._reasoning_text.cut()
                self._answer_text.cut()
                self._text += self._marked.reasoning_marker()

    def _take_image(self, token_id: int) -> None:
        if self._tracker:
            self._sort(self._tracker.feed(token_id, mute=True))
            if self._tracker.thinking:
                return
        if not self._image:
            self._flush_markers()
            self._text += self._answer.flush()
            self._answer_text = Detokenizer(strip_leading_space=self._strips_space)
        if not self._stops.found:
            self._image.append(token_id)

    def _end_image(self) -> None:
        if self._image:
            self._parts.append((self._text, self._image))
            self._text, self._image = "", []

    def _flush_markers(self) -> None:
        if self._tracker:
            self._sort(self._tracker.flush())

    def _finish(self, reason: "FinishReason.ValueType", delta: Delta) -> None:
        self._end_image()
        self._flush_markers()
        self._text += self._marked.finish(cut=reason != STOP) if self._marked else self._stops.flush()
        if self._stops.found:
            reason, delta.stop_string = STOP, self._stops.found
        delta.finish_reason = TOOL_CALLS if reason == STOP and self._marked and self._marked.call_count else reason
        if self._tracker:
            delta.reasoning_tokens = self._tracker.thinking_tokens

    def _write_parts(self, delta: Delta) -> None:
        for text, image in self._parts:
            if text:
                delta.parts.add(text=text)
            delta.parts.add().image.token_ids.extend(image)
        if self._text:
            delta.parts.add(text=self._text)
        self._text = "".join(text for text, _ in self._parts) + self._text
        self._parts.clear()

    def _replay(self) -> Iterator[None]:
        for count, token_id in enumerate(self._choice.token_ids, 1):
            self._take(token_id, token_id in self._mute)
            self._text = self._reasoning = ""
            if not count % _STEP:
                yield
        self._parts.clear()
        if self._marked:
            self._marked.calls.clear()

    def _report_prompt(self, output: PromptOutput) -> Iterator[None]:
        assert self._first is not None
        job, report = self._job, self._first.prompt
        report.SetInParent()
        report.cached_tokens = min(output.cached_tokens, len(job.token_ids))
        if self._choice.index:
            return
        if job.reporting.return_token_ids:
            report.token_ids.extend(job.token_ids)
        if job.reporting.echo:
            report.text = job.prompt_text
        if job.reporting.HasField("prompt_logprobs"):
            step = _STEP // (job.reporting.prompt_logprobs + 1) + 1
            pairs = zip(job.token_ids, chain([None], output.scores), strict=True)
            for count, (token_id, scores) in enumerate(pairs, 1):
                self._logprobs.append(report.logprobs, token_id, scores)
                if not count % step:
                    yield


def _mute_ids(job: Job, syntax: Syntax, tokenizer: "Tokenizer") -> Container[int]:
    """The tokens that give no text. A marker that is a special token still has to reach its parser."""
    if job.reporting.HasField("skip_special_tokens") and not job.reporting.skip_special_tokens:
        return frozenset()
    form = REASONINGS[job.reasoning.parser]
    texts = syntax.markers + ((form.opening, form.closing) if job.HasField("reasoning") else ())
    markers = {tokenizer.token_id(found[0]) for text in texts for found in tokenizer.find_special(text)}
    return tokenizer.special_ids - markers if markers else tokenizer.special_ids
