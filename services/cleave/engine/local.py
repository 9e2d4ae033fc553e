"""Prefill and decode in one process and with no sockets, for the offline API."""

from collections.abc import Iterable
from contextlib import ExitStack
from threading import Event

from cleave.checkpoint.source import Checkpoint
from cleave.engine.base import Engine
from cleave.engine.embedding import EmbeddingSequence
from cleave.engine.images import PixelsByDigest
from cleave.engine.loading import load_engine
from cleave.engine.paged import PagedEngine
from cleave.engine.streams import DecodeStreams
from cleave.engine.tiers import tier_fetches
from cleave.errors import CleaveError, InvalidRequest
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Adapter
from cleave.v1.decode_pb2 import DecodeStart, Output
from cleave.v1.inference_pb2 import Embedding
from cleave.v1.job_pb2 import Job

_LINK = 0
_WAIT_SECONDS = 0.05  # short, as the caller may have new streams to start


class LocalEngine:
    """For one thread at a time."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        engine = load_engine(settings, checkpoint, "offline")
        self._engine: Engine | None = engine
        self._streams: DecodeStreams | None = None
        self._woken = Event()  # by a grammar, an adapter or fetched blocks that are ready
        engine.adapters.wake = self._woken.set
        if isinstance(engine, PagedEngine):
            try:
                fetches = tier_fetches(settings, engine, self._woken.set)
                self._streams = DecodeStreams(settings, engine, fetches, self._woken.set)
            except BaseException:
                engine.close()
                raise

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise CleaveError("The model has been closed.")
        return self._engine

    @property
    def fingerprint(self) -> str:
        """As a decode worker's."""
        return self.engine.fingerprint + ("" if self._streams is None else self._streams.sampler.fingerprint_suffix)

    @property
    def busy(self) -> bool:
        return self._streams is not None and (len(self._streams) > 0 or self._streams.has_outputs)

    def start(self, start: DecodeStart, pixels: PixelsByDigest) -> None:
        """A start that cannot be served gives failures from `step`."""
        if not isinstance(self.engine, PagedEngine) or self._streams is None:
            raise InvalidRequest("This model gives embeddings, and cannot generate.", param="model")
        self._streams.start(_LINK, start, pixels)

    def check_adapter(self, adapter: Adapter) -> None:
        """On any thread."""
        self.engine.adapters.read(adapter)

    def cancel(self, stream: int) -> None:
        if self._streams is not None:
            self._streams.cancel(_LINK, stream)

    def step(self) -> list[Output]:
        """May give nothing: in the middle of a prompt, or while every stream waits for its grammar."""
        if self._streams is None:
            return []
        self._step()
        return self._streams.take_outputs().get(_LINK, [])

    def embed(self, jobs: Iterable[Job], pixels: PixelsByDigest) -> list[Embedding]:
        """Streams go on meanwhile; their outputs come with the next `step`."""
        engine, sequences, embeddings = self.engine, [], []
        with ExitStack() as stack:
            for job in jobs:
                engine.check(job, list(job.token_ids))
                sequences.append(sequence := EmbeddingSequence(job, pixels))
                engine.add(sequence)
                stack.callback(engine.remove, sequence)
            for sequence in sequences:
                while not sequence.finished:
                    self._step()
                if sequence.error is not None:
                    raise sequence.error
                embeddings.append(sequence.take_embedding(engine.head))
        return embeddings

    def close(self) -> None:
        """Lets go of the model and the KV pool."""
        if self._engine is not None:
            self._engine.close()
        self._engine = self._streams = None

    def _step(self) -> None:
        self._woken.clear()
        busy = self.engine.step().busy if self._streams is None else self._streams.step()
        if not busy and (self._streams or self.engine.adapters.waiting):
            self._woken.wait(_WAIT_SECONDS)
