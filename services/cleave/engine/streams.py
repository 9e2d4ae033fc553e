"""Turns starts into sequences and steps into outputs, and decides which KV to ask a prefill worker for."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from cleave.engine.base import contain
from cleave.engine.generation import Generation
from cleave.engine.paged import PagedEngine
from cleave.engine.prompt import Prompt
from cleave.engine.sampling.sampler import Sampler
from cleave.engine.sampling.shared import detached
from cleave.engine.sequence import Sequence
from cleave.errors import CleaveError, InvalidRequest, PeerUnavailable
from cleave.settings import Settings
from cleave.telemetry.stopwatch import Stopwatch
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.decode_pb2 import DecodeStart, Output, PromptOutput
from cleave.v1.inference_pb2 import LENGTH
from cleave.v1.prefill_pb2 import Prefilled, PrefillRequest
from cleave.v1.preprocessor_pb2 import Pixels


@dataclass(eq=False)
class _Family:
    """The choices of one start."""

    link: int
    prefill: Peer | None
    members: dict[int, Generation] = field(default_factory=dict)  # by stream
    # Computes the prompt once, where it is shared or scored, and holds it until every choice has forked from it.
    stem: Prompt | None = None
    unforked: set[Generation] = field(default_factory=set)
    reports: dict[Generation, PromptOutput] = field(default_factory=dict)  # that are still to be sent
    reporter: Generation | None = None  # choice 0, whose report alone has the prompt's scores
    stopwatch: Stopwatch | None = None  # until the first output


@dataclass(eq=False)
class Fetch:
    """KV on its way from a prefill worker. It holds `blocks` itself, as it may outlive its sequence."""

    peer: Peer
    request: PrefillRequest
    blocks: list[int]
    family: _Family
    sequence: Sequence
    began: float = field(default_factory=time.monotonic)


class Fetcher(Protocol):
    """Answers each fetch that it begins, aborted or not, with one call of `Streams.end_fetch`."""

    def begin(self, fetch: Fetch) -> None: ...

    def abort(self, fetch: Fetch) -> None: ...


class Streams:
    """A stream is named by its link and its id there. Without a `fetcher`, everything is computed here."""

    def __init__(self, settings: Settings, engine: PagedEngine, sampler: Sampler, fetcher: Fetcher | None) -> None:
        self._settings = settings
        self._engine = engine
        self._sampler = sampler
        self._fetcher = fetcher
        self._families: dict[tuple[int, int], _Family] = {}  # by link and stream
        self._fetches: dict[Sequence, Fetch] = {}
        self._outputs: defaultdict[int, list[Output]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._families)

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs)

    def take_outputs(self) -> Mapping[int, list[Output]]:
        """By link, since the last call."""
        outputs, self._outputs = self._outputs, defaultdict(list)
        return outputs

    def start(self, link: int, start: DecodeStart, pixels: Mapping[bytes, Pixels]) -> None:
        for choice in start.choices:
            self.cancel(link, choice.stream)
        try:
            family = self._open(link, start)
        except Exception as error:
            failure = contain(error).to_failure()
            self._outputs[link] += [Output(stream=choice.stream, failure=failure) for choice in start.choices]
            return
        for sequence in filter(None, [family.stem, *family.members.values()]):
            if sequence.pictures is not None:
                sequence.pictures.pixels = pixels
            self._engine.add(sequence)
        for generation in list(family.members.values()):
            self._families[link, generation.stream] = family
            if family.stem is None and generation.room <= 0:
                self._emit(family, generation, Output(stream=generation.stream, finish_reason=LENGTH))

    def cancel(self, link: int, stream: int) -> None:
        """Ends a stream without a word. Does nothing to one that has ended."""
        if (family := self._families.pop((link, stream), None)) is None:
            return
        generation = family.members.pop(stream)
        family.reports.pop(generation, None)
        self._remove(generation)
        self._spare_stem(family, generation)

    def end_fetch(self, fetch: Fetch, result: Prefilled | CleaveError) -> None:
        scheduler, sequence, family = self._engine.scheduler, fetch.sequence, fetch.family
        scheduler.pool.release(fetch.blocks)
        if self._fetches.pop(sequence, None) is None:
            return
        sequence.pinned = sequence.paused = False
        if isinstance(result, Prefilled):
            sequence.work += result.computed_tokens
            if family.stopwatch is not None:
                family.stopwatch.fetched(fetch.began, result.timing)
            if isinstance(sequence, Prompt) and fetch.request.score:
                sequence.scores = list(result.scores)
            scheduler.advance(sequence, len(sequence.token_ids) - 1)
            return
        # What was copied is not trusted, and it may have overwritten the start of a block that was forked.
        sequence.computed = fetch.request.first_block * self._settings.block_size
        if isinstance(result, PeerUnavailable) and sequence.preempted and not _needs_pictures(sequence):
            family.prefill = None  # chosen long ago, and gone since
        else:
            sequence.error = result
            sequence.listener(sequence)

    def _open(self, link: int, start: DecodeStart) -> _Family:
        job = start.job
        prompt = list(job.token_ids)
        self._engine.check(job, prompt, job.sampling.max_tokens)
        if any(len(prompt) - 1 in media.rows[-1:] for media in job.media):
            raise InvalidRequest("A prompt cannot end inside a picture.", param="messages")
        family = _Family(link, detached(start.prefill) if start.HasField("prefill") else None, stopwatch=Stopwatch())
        reporter = next((choice for choice in start.choices if choice.index == 0 and not choice.token_ids), None)
        scored = reporter is not None and job.reporting.HasField("prompt_logprobs")
        if scored or (len(start.choices) > 1 and job.sampling.max_tokens):
            family.stem = Prompt(
                self._sampler.jobs.of(job).job, prompt, partial(self._hear_stem, family), scored=scored
            )
        plan = start.plan if start.HasField("plan") else None
        for choice in start.choices:
            if choice.token_ids:
                self._engine.check(job, choice.token_ids[:], len(prompt))
            generation = Generation(job, choice, self._sampler.open(job, plan, choice), partial(self._hear, family))
            generation.origin = family.stem
            family.members[choice.stream] = generation
        for choice in start.choices:
            if not choice.token_ids:
                family.reports[family.members[choice.stream]] = PromptOutput()
        if reporter is not None:
            family.reporter = family.members[reporter.stream]
        if family.stem is not None:
            family.unforked = set(family.members.values())
        return family

    def _hear_stem(self, family: _Family, stem: Prompt) -> None:
        if stem.error is None:
            self._consider_fetch(family, stem)
        if stem.error is not None:
            for generation in [member for member in family.members.values() if member in family.unforked]:
                self._emit(family, generation, Output(stream=generation.stream, failure=stem.error.to_failure()))

    def _hear(self, family: _Family, generation: Generation) -> None:
        if family.stem is not None and generation in family.unforked:
            generation.work += family.stem.work
            if generation is family.reporter and (report := family.reports.get(generation)):
                report.scores.extend(family.stem.scores)
            self._spare_stem(family, generation)
        if (output := generation.take_output()) is not None:
            self._emit(family, generation, output)
        elif generation.room <= 0:
            generation.work += 1  # the last token was not cached, though nobody needs to run it
            self._emit(family, generation, Output(stream=generation.stream, finish_reason=LENGTH))
        elif generation.error is None:
            self._consider_fetch(family, generation)
        if generation.error is not None:
            self._emit(family, generation, Output(stream=generation.stream, failure=generation.error.to_failure()))

    def _emit(self, family: _Family, generation: Generation, output: Output) -> None:
        failed = output.HasField("failure")
        if (report := family.reports.pop(generation, None)) is not None and not failed:
            report.cached_tokens = max(0, len(generation.job.token_ids) - generation.work) if generation.work else 0
            output.prompt.CopyFrom(report)
        if family.stopwatch is not None and not failed:
            output.timing.CopyFrom(family.stopwatch.read())
            family.stopwatch = None
        self._outputs[family.link].append(output)
        if failed or output.finish_reason:
            self.cancel(family.link, generation.stream)

    def _consider_fetch(self, family: _Family, sequence: Sequence) -> None:
        if family.stopwatch is not None and sequence.admitted:
            family.stopwatch.admitted()
        known = len(sequence.token_ids) - 1
        if self._fetcher is None or not sequence.admitted or sequence.computed >= known:
            return
        needs_pictures = _needs_pictures(sequence)
        if family.prefill is None:
            if needs_pictures:
                sequence.error = PeerUnavailable("Pictures need a prefill worker, and the request has none.")
            return
        if not needs_pictures and known - sequence.computed <= self._settings.local_prefill_tokens:
            return
        request = PrefillRequest(
            fingerprint=self._engine.fingerprint,
            job=sequence.job,
            generated=sequence.token_ids[len(sequence.job.token_ids) :],
            first_block=sequence.computed // self._settings.block_size,
            score=sequence.reusable < known,
        )
        scheduler = self._engine.scheduler
        blocks = sequence.blocks[request.first_block : scheduler.blocks_for(known)].tolist()
        scheduler.pool.hold(blocks)
        sequence.pinned = sequence.paused = True
        self._fetches[sequence] = Fetch(family.prefill, request, blocks, family, sequence)
        self._fetcher.begin(self._fetches[sequence])

    def _spare_stem(self, family: _Family, generation: Generation) -> None:
        """This choice no longer waits for the stem, which goes when none does."""
        family.unforked.discard(generation)
        if family.stem is not None and not family.unforked:
            self._remove(family.stem)
            family.stem = None
            for member in family.members.values():
                member.origin = None

    def _remove(self, sequence: Sequence) -> None:
        self._engine.remove(sequence)
        if self._fetcher is not None and (fetch := self._fetches.pop(sequence, None)):
            self._fetcher.abort(fetch)


def _needs_pictures(sequence: Sequence) -> bool:
    return sequence.pictures is not None and bool(sequence.pictures.needed(sequence.computed))
