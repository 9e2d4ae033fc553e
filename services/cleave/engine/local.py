"""Prefill and decode in one process and with no sockets, for the offline API."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from threading import Event

from cleave.checkpoint.source import Checkpoint
from cleave.engine.base import Engine
from cleave.engine.loading import load_engine
from cleave.engine.paged import PagedEngine
from cleave.engine.pooling import Pooled
from cleave.engine.sampling.sampler import Sampler
from cleave.engine.streams import Streams
from cleave.errors import CleaveError, InvalidRequest
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.decode_pb2 import DecodeStart, Output
from cleave.v1.inference_pb2 import Embedding
from cleave.v1.job_pb2 import Job
from cleave.v1.preprocessor_pb2 import Pixels

_LINK = 0
_GRAMMAR_WAIT_SECONDS = 0.05  # short, as the caller may have new streams to start


class LocalEngine:
    """For one thread at a time."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        engine = load_engine(settings, checkpoint, "offline")
        self._engine: Engine | None = engine
        self._streams: Streams | None = None
        self._grammar_ready = Event()
        with ExitStack() as closing:
            closing.callback(engine.close)
            if isinstance(engine, PagedEngine):
                sampler = Sampler(settings, load_tokenizer(checkpoint))
                closing.callback(sampler.close)
                sampler.on_ready = self._grammar_ready.set
                self._streams = Streams(settings, engine, sampler, fetcher=None)
            self._closing = closing.pop_all()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise CleaveError("The model has been closed.")
        return self._engine

    @property
    def busy(self) -> bool:
        return self._streams is not None and (len(self._streams) > 0 or self._streams.has_outputs)

    def start(self, start: DecodeStart, pixels: Mapping[bytes, Pixels]) -> None:
        """A start that cannot be served gives failures from `step`."""
        if not isinstance(self.engine, PagedEngine) or self._streams is None:
            raise InvalidRequest("This model gives embeddings, and cannot generate.", param="model")
        self._streams.start(_LINK, start, pixels)

    def cancel(self, stream: int) -> None:
        if self._streams is not None:
            self._streams.cancel(_LINK, stream)

    def step(self) -> list[Output]:
        """May give nothing: in the middle of a prompt, or while every stream waits for its grammar."""
        if self._streams is None:
            return []
        self._step()
        return self._streams.take_outputs().get(_LINK, [])

    def pool(self, jobs: Iterable[Job], pixels: Mapping[bytes, Pixels]) -> list[Embedding]:
        """Streams go on meanwhile; their outputs come with the next `step`."""
        engine = self.engine
        embeddings: dict[Pooled, Embedding] = {}
        errors: list[CleaveError] = []

        def hear(sequence: Pooled) -> None:
            if sequence.error is not None:
                errors.append(sequence.error)
            elif not sequence.remaining:
                embeddings[sequence] = sequence.take_embedding()
                engine.remove(sequence)

        with ExitStack() as stack:
            sequences = []
            for job in jobs:
                engine.check(job, list(job.token_ids))
                sequences.append(sequence := Pooled(job, hear))
                if sequence.pictures is not None:
                    sequence.pictures.pixels = pixels
                engine.add(sequence)
                stack.callback(engine.remove, sequence)
            while len(embeddings) < len(sequences):
                self._step()
                if errors:
                    raise errors[0]
        return [embeddings[sequence] for sequence in sequences]

    def close(self) -> None:
        """Lets go of the model and the KV pool."""
        self._closing.close()
        self._engine = self._streams = None

    def _step(self) -> None:
        self._grammar_ready.clear()
        if not self.engine.step() and self._streams:
            self._grammar_ready.wait(_GRAMMAR_WAIT_SECONDS)
