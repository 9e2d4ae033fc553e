"""The engine loop for causal models, on CPUs and GPUs: continuous batching over a paged KV cache."""

import time
from functools import partial

import numpy as np

from cleave.checkpoint.source import Checkpoint
from cleave.engine.adapters.pool import AdapterPool
from cleave.engine.base import Engine, StepResult
from cleave.engine.head import HeadStep
from cleave.engine.sampling.host import HostSampler
from cleave.engine.scheduler import Scheduler
from cleave.engine.sequence import Chunk, Sequence
from cleave.engine.speculation.prompt_lookup import PromptLookup
from cleave.engine.step import ModelRunner, Step
from cleave.kv.manager import KVCacheManager
from cleave.kv.memory import KVMemory
from cleave.kv.sources.rate import Rate
from cleave.models.base import Decoder
from cleave.ops.base import DeviceSampler, Ops
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Load

# A step with draft tokens makes a GPU wait for the host. Every stream pays for that, and only their own gains.
_GPU_SPECULATES_AMONG = 2


class PagedEngine(Engine):
    """Given a device's own `sampler`, it overlaps scheduling: a step is launched before the last is collected."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        fingerprint: str,
        model: Decoder,
        ops: Ops,
        memory: KVMemory,
        sampler: DeviceSampler | None,
    ) -> None:
        super().__init__(checkpoint, fingerprint, AdapterPool(settings, model))
        self.memory = memory
        self.overlaps = sampler is not None
        self.kv = KVCacheManager(memory, prefix_caching=settings.enable_prefix_caching)
        among = _GPU_SPECULATES_AMONG if self.overlaps else settings.speculative_tokens
        self.scheduler = Scheduler(settings, self.kv, PromptLookup(), among)
        config, cache = checkpoint.config, ops.tensors.kv_cache(memory.own, model.layout)
        slots = self.adapters.slots
        self._runner = ModelRunner(model, ops, cache, sampler or HostSampler(ops.tensors), config.vocab_size, slots)
        self.rate = Rate()  # of its steps, by their tokens
        self.step_seconds = 0.0  # the last one's
        self._in_flight: Step | None = None
        self._began = 0.0  # when the device could begin the step that is collected next
        if sampler is not None and config.generates:
            # The head's kernels go by the number of rows, and no stream is to wait for a compiler.
            for power in range(sampler.rows.bit_length()):
                hidden = np.zeros((1 << power, config.hidden_size), np.float32)
                ops.tensors.to_numpy(model.logits(ops.tensors.from_numpy(hidden)))

    def add(self, sequence: Sequence) -> None:
        if not self.adapters.holds_back(sequence):
            self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.adapters.release(sequence)
        self.scheduler.remove(sequence)

    def admit(self) -> list[Sequence]:
        for sequence in self.adapters.take_ready():
            self.scheduler.add(sequence)
        return self.scheduler.admit()

    def step(self) -> StepResult:
        """With overlap, the forward pass needs no token from the host, and the sampling rules know every token."""
        if heads := self.scheduler.schedule_heads():
            return self._step_heads(heads)
        last, preemptions, ran = self._in_flight, self.scheduler.preemptions, list[Chunk]()
        if last is not None and last.speculates:
            ran += self._collect()  # until its draft tokens are verified, nobody knows where the next step begins

        chunks = self.scheduler.schedule()
        if self._in_flight is None:
            self._began = time.monotonic()
        step = self._launch(chunks)
        ran += [chunk for chunk in chunks if not chunk.sequence.admitted]  # failed in the launch
        ran += self._collect()  # the last step, which the device has run meanwhile
        if step is not None:
            self._in_flight = step
            self.scheduler.launched(step.chunks)
            step.sample()
        if not self.overlaps:
            ran += self._collect()

        busy = last is not None or bool(chunks) or self.scheduler.preemptions > preemptions
        return StepResult([chunk.sequence for chunk in ran] + self.adapters.take_failed(), busy)

    def load(self) -> Load:
        load, scheduler = self.kv.load(), self.scheduler
        prompts = [sequence.remaining for sequence in scheduler.waiting + scheduler.running if sequence.parent is None]
        load.queued_tokens, load.preemptions = sum(tokens for tokens in prompts if tokens > 1), scheduler.preemptions
        load.hit_tokens["pool"] = scheduler.hit_tokens
        return load

    def _step_heads(self, chunks: list[Chunk]) -> StepResult:
        """Never with overlap, so no step is in flight."""
        step = HeadStep(self._runner, chunks)
        self.scheduler.launched(chunks)
        step.sample()
        step.collect()
        self.scheduler.collected(chunks)
        return StepResult([chunk.sequence for chunk in chunks], True)

    def _launch(self, chunks: list[Chunk]) -> Step | None:
        """A sequence with an image that cannot be encoded fails, and is left out."""
        for chunk in chunks:
            if (images := chunk.sequence.images) is not None:
                try:
                    images.encode(chunk.start, chunk.stop, partial(self._runner.encode_media, chunk.sequence))
                except Exception as error:
                    chunk.sequence.fail(error)
                    self.scheduler.remove(chunk.sequence)
        sound = [chunk for chunk in chunks if chunk.sequence.admitted]
        return Step(self._runner, sound) if sound else None

    def _collect(self) -> list[Chunk]:
        step, self._in_flight = self._in_flight, None
        if step is None:
            return []
        tokens = sum(len(chunk.token_ids) for chunk in step.chunks)
        step.collect()
        now = time.monotonic()
        self.step_seconds, self._began = now - self._began, now
        self.rate.record(tokens, self.step_seconds)
        self.scheduler.collected(step.chunks)
        return step.chunks
