"""Turns starts into sequences and steps into outputs, and asks the block sources for the KV that a sequence lacks."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cleave.engine.choice import ChoiceSequence
from cleave.engine.fetches import Fetches
from cleave.engine.images import PixelsByDigest
from cleave.engine.paged import PagedEngine
from cleave.engine.prompt import PromptSequence
from cleave.engine.sampling.sampler import Sampler
from cleave.engine.sampling.shared import detached
from cleave.engine.sequence import Sequence, contain
from cleave.errors import CleaveError, InvalidRequest, PeerUnavailable
from cleave.kv.sources.fetcher import Fetch
from cleave.settings import Settings
from cleave.telemetry.stopwatch import Stopwatch
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.decode_pb2 import DecodeStart, Output, PromptOutput
from cleave.v1.inference_pb2 import LENGTH
from cleave.v1.job_pb2 import Timing

NO_PREFILL_FOR_IMAGES = "Images need a prefill worker, and the request has none."


@dataclass(eq=False)
class _SequenceGroup:
    """The choices of one start."""

    link: int
    prefill: Peer | None
    members: dict[int, ChoiceSequence] = field(default_factory=dict)  # by stream
    # Computes the prompt once, where it is shared or scored, and holds it until every choice has forked from it.
    parent: PromptSequence | None = None
    unforked: set[ChoiceSequence] = field(default_factory=set)
    reports: dict[ChoiceSequence, PromptOutput] = field(default_factory=dict)  # that are still to be sent
    reporter: ChoiceSequence | None = None  # choice 0, whose report alone has the prompt's scores
    stopwatch: Stopwatch | None = field(default_factory=Stopwatch)  # until the first output


class DecodeStreams:
    """A stream is named by its link and its id there. Without `fetches`, everything is computed here."""

    def __init__(
        self, settings: Settings, engine: PagedEngine, fetches: Fetches | None, wake: Callable[[], None]
    ) -> None:
        """`wake` is called, on another thread, when a stream that waited for its grammar can move."""
        self.sampler = Sampler(settings, load_tokenizer(engine.checkpoint), wake)
        engine.held.callback(self.sampler.grammars.close)
        self._engine = engine
        self._fetches = fetches
        self._choices: dict[tuple[int, int], ChoiceSequence] = {}  # by link and stream
        self._groups: dict[Sequence, _SequenceGroup] = {}
        self._outputs: defaultdict[int, list[Output]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._choices)

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs)

    def take_outputs(self) -> Mapping[int, list[Output]]:
        """By link, since the last call."""
        outputs, self._outputs = self._outputs, defaultdict(list)
        return outputs

    def start(self, link: int, start: DecodeStart, pixels: PixelsByDigest | None = None) -> None:
        for choice in start.choices:
            self.cancel(link, choice.stream)
        try:
            group = self._open(link, start, pixels)
        except Exception as error:
            failure = contain(error).to_failure()
            self._outputs[link] += [Output(stream=choice.stream, failure=failure) for choice in start.choices]
            return
        for sequence in filter(None, [group.parent, *group.members.values()]):
            self._groups[sequence] = group
            self._engine.add(sequence)
        for member in list(group.members.values()):
            self._choices[link, member.stream] = member
            if group.parent is None and member.room <= 0:
                self._emit(group, member, Output(stream=member.stream, finish_reason=LENGTH))

    def cancel(self, link: int, stream: int) -> None:
        """Ends a stream without a word. Does nothing to one that has ended."""
        if (member := self._choices.pop((link, stream), None)) is None:
            return
        group = self._groups[member]
        del group.members[stream]
        group.reports.pop(member, None)
        self._remove(member)
        self._spare_parent(group, member)

    def step(self) -> bool:
        """False when nothing can move until something is changed from outside."""
        admitted = self._engine.admit()
        for sequence in admitted:
            if group := self._groups.get(sequence):
                self._admitted(group, sequence)
        fetched = self._fetches is not None and self._fetches.collect(self._fetched)
        ran, busy = self._engine.step()
        for sequence in ran:
            if (group := self._groups.get(sequence)) is None:
                continue
            if isinstance(sequence, ChoiceSequence) and (output := sequence.take_output()) is not None:
                self._emit(group, sequence, output)
            if sequence.error is not None:
                self._fail(group, sequence, sequence.error)
        return busy or fetched or bool(admitted)

    def _open(self, link: int, start: DecodeStart, pixels: PixelsByDigest | None) -> _SequenceGroup:
        job = start.job
        prompt = list(job.token_ids)
        self._engine.check(job, prompt, job.sampling.max_tokens)
        if any(len(prompt) - 1 in media.rows[-1:] for media in job.media):
            raise InvalidRequest("A prompt cannot end inside an image.", param="messages")
        group = _SequenceGroup(link, detached(start.prefill) if start.HasField("prefill") else None)
        reporter = next((choice for choice in start.choices if choice.index == 0 and not choice.token_ids), None)
        scored = reporter is not None and job.reporting.HasField("prompt_logprobs")
        if scored or (len(start.choices) > 1 and job.sampling.max_tokens):
            group.parent = PromptSequence(self.sampler.jobs.of(job).job, prompt, pixels, scored=scored)
        plan = start.plan if start.HasField("plan") else None
        for choice in start.choices:
            if choice.token_ids:
                self._engine.check(job, choice.token_ids[:], len(prompt))
            member = ChoiceSequence(choice, self.sampler.open(job, plan, choice), pixels)
            member.parent, group.members[choice.stream] = group.parent, member
        group.reports = {group.members[each.stream]: PromptOutput() for each in start.choices if not each.token_ids}
        if reporter is not None:
            group.reporter = group.members[reporter.stream]
        if group.parent is not None:
            group.unforked = set(group.members.values())
        return group

    def _admitted(self, group: _SequenceGroup, sequence: Sequence) -> None:
        if group.stopwatch is not None:
            group.stopwatch.admitted()
        if isinstance(sequence, ChoiceSequence) and group.parent is not None and sequence in group.unforked:
            if sequence is group.reporter:
                group.reports[sequence].scores.extend(group.parent.scores)
            self._spare_parent(group, sequence)
            if sequence.room <= 0:
                self._engine.scheduler.credit(sequence, 1)  # the last token was not cached, though nobody will run it
                self._emit(group, sequence, Output(stream=sequence.stream, finish_reason=LENGTH))
                return
        self._fetch_missing(group, sequence)

    def _fetch_missing(self, group: _SequenceGroup, sequence: Sequence) -> None:
        if self._fetches is not None and not self._fetches.seek(sequence, group.prefill) and sequence.lacking:
            self._fail(group, sequence, PeerUnavailable(NO_PREFILL_FOR_IMAGES))

    def _fetched(self, sequence: Sequence, fetch: Fetch) -> None:
        """Only prefill's failure fails the attempt: the gateway then finds another prefill worker."""
        group = self._groups[sequence]
        if isinstance(result := fetch.result, Exception):
            if not (isinstance(result, PeerUnavailable) and sequence.preempted and not sequence.lacking):
                self._fail(group, sequence, contain(result))
                return
            group.prefill = None  # chosen long ago, and gone since
        else:
            if group.stopwatch is not None and result.blocks:
                group.stopwatch.fetched(fetch.began, result.prefilled.timing if result.prefilled else Timing())
            if isinstance(sequence, PromptSequence) and fetch.missing.scored and result.prefilled:
                sequence.adopt_scores(result.prefilled.scores)
        self._fetch_missing(group, sequence)

    def _fail(self, group: _SequenceGroup, sequence: Sequence, error: CleaveError) -> None:
        """A parent takes along the choices that wait for it."""
        failed = set(group.unforked) if sequence is group.parent else {sequence}
        for member in [member for member in group.members.values() if member in failed]:
            self._emit(group, member, Output(stream=member.stream, failure=error.to_failure()))

    def _emit(self, group: _SequenceGroup, member: ChoiceSequence, output: Output) -> None:
        failed = output.HasField("failure")
        if (report := group.reports.pop(member, None)) is not None and not failed:
            report.cached_tokens = max(0, len(member.job.token_ids) - member.work) if member.work else 0
            output.prompt.CopyFrom(report)
        if group.stopwatch is not None and not failed:
            output.timing.CopyFrom(group.stopwatch.read())
            group.stopwatch = None
        self._outputs[group.link].append(output)
        if failed or output.finish_reason:
            self.cancel(group.link, member.stream)

    def _spare_parent(self, group: _SequenceGroup, member: ChoiceSequence) -> None:
        """This choice no longer waits for the parent, which goes when none does."""
        group.unforked.discard(member)
        if group.parent is not None and not group.unforked:
            self._remove(group.parent)
            group.parent = None
            for other in group.members.values():
                other.parent = None

    def _remove(self, sequence: Sequence) -> None:
        del self._groups[sequence]
        self._engine.remove(sequence)
        if self._fetches is not None:
            self._fetches.forget(sequence)
