"""Preprocessor, postprocessor and engine in one process. The engine has a thread of its own."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from pydantic import ValidationError

from cleave.checkpoint.source import open_checkpoint
from cleave.engine.local import LocalEngine
from cleave.errors import CleaveError, StartupError, Unavailable
from cleave.gateway.limits import check_request
from cleave.offline.results import EmbeddingOutput
from cleave.ops.gpu.allotment import allot
from cleave.ops.gpu.choose import release_memory
from cleave.postprocessor.core import Postprocessor
from cleave.postprocessor.stream import ReplyStream
from cleave.preprocessor.core import Preparation, Preprocessor
from cleave.settings import MODEL_SERVICES, Settings, declared
from cleave.v1.decode_pb2 import DecodeStart
from cleave.v1.inference_pb2 import Delta, Request
from cleave.v1.job_pb2 import Choice
from cleave.v1.preprocessor_pb2 import PrepareRequest

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# Called on the engine's thread with a request's place in its batch, and a delta of it or the error that ends it.
Listener = Callable[[int, Delta | CleaveError], None]

_OF_SERVICES = {
    *("bind_host", "bind_port", "advertise_host", "kv_port", "kv_transport"),
    *("local_prefill_tokens", "step_timeout"),
}


@dataclass(frozen=True)
class _Stream:
    reply: ReplyStream
    listener: Listener
    place: int


def offline_settings(options: Mapping[str, Any]) -> Settings:
    """Refuses the settings that would do nothing without a cluster."""
    for name in options.keys() & Settings.model_fields.keys():
        flag = declared(Settings.model_fields[name])
        if name in _OF_SERVICES or not flag.roles or not set(flag.roles) <= set(MODEL_SERVICES):
            raise StartupError(f"`{name}` is a setting of a cluster, and has no meaning offline.")
    try:
        return Settings(**options)
    except ValidationError as error:
        first = error.errors()[0]
        reason = "there is no such setting" if first["type"] == "extra_forbidden" else first["msg"]
        raise StartupError(f"Invalid `{first['loc'][0]}`: {reason}.") from None


class Pipeline:
    """Safe to call from any thread. Requests from all callers share the engine's batches."""

    def __init__(self, given: Settings) -> None:
        release_memory()  # of a model that was dropped without being closed
        (settings,) = allot(given, open_checkpoint(given, weights=False, progress=True), [given.tensor_parallel_size])
        for name, reason in given.without_effect(settings).items():
            log.warning("`%s` is accepted but has %s", name, reason)
        checkpoint = open_checkpoint(settings, weights=True, progress=True)
        self.batch_size = settings.max_num_seqs
        self._preprocessor = Preprocessor(settings, checkpoint)
        self._postprocessor = Postprocessor(settings, checkpoint)
        self._stream_ids = count(1)
        self._closed = False
        self._lock = threading.Lock()
        # The rest belongs to this thread, which takes orders between steps.
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="cleave-engine")
        self._streams: dict[int, _Stream] = {}
        self._stepping = False
        self._engine = self._submit(lambda: LocalEngine(settings, checkpoint)).result()

    def prepare(self, request: Request, *, pooling: bool = False) -> Preparation:
        check_request(request)
        return self._preprocessor.prepare(PrepareRequest(request_id=uuid.uuid4().hex, request=request, pooling=pooling))

    @contextmanager
    def running(self, preparations: Sequence[Preparation], listener: Listener) -> Iterator[None]:
        """Generates for requests of one prompt each. Leaving the block cancels whatever is unfinished."""
        streams: list[int] = []
        try:
            self._submit(lambda: self._guarded(lambda: self._start(preparations, listener, streams)))
            yield
        finally:
            with suppress(Unavailable):
                self._submit(lambda: self._guarded(lambda: self._cancel(streams)))

    def embed(self, preparations: Sequence[Preparation]) -> Future[list[EmbeddingOutput]]:
        jobs = [job for preparation in preparations for job in preparation.jobs]
        pixels = {digest: item for preparation in preparations for digest, item in preparation.pixels.items()}
        return self._submit(
            lambda: [
                EmbeddingOutput(list(job.token_ids), list(embedding.values))
                for job, embedding in zip(jobs, self._engine.pool(jobs, pixels), strict=True)
            ]
        )

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._thread.submit(self._shut_down)
        self._thread.shutdown()

    def _submit(self, work: Callable[[], Result]) -> Future[Result]:
        with self._lock:
            if self._closed:
                raise Unavailable("The model has been closed.")
            return self._thread.submit(work)

    def _start(self, preparations: Sequence[Preparation], listener: Listener, streams: list[int]) -> None:
        for place, preparation in enumerate(preparations):
            (job,) = preparation.jobs
            choices = [Choice(stream=next(self._stream_ids), index=index) for index in range(job.sampling.n)]
            try:
                for choice in choices:
                    self._streams[choice.stream] = _Stream(self._postprocessor.open(job, choice), listener, place)
                    streams.append(choice.stream)
                start = DecodeStart(job=job, choices=choices, plan=self._postprocessor.plan(job))
                self._engine.start(start, preparation.pixels)
            except Exception as error:
                listener(place, _reported(error))
                break
        self._keep_stepping()

    def _cancel(self, streams: Sequence[int]) -> None:
        for stream_id in streams:
            if self._streams.pop(stream_id, None):
                self._engine.cancel(stream_id)

    def _keep_stepping(self) -> None:
        if self._streams and not self._stepping:
            with suppress(Unavailable):
                self._submit(lambda: self._guarded(self._step))
                self._stepping = True

    def _step(self) -> None:
        self._stepping = False
        for output in self._engine.step():
            if (stream := self._streams.get(output.stream)) is None:
                continue
            if output.HasField("failure"):
                del self._streams[output.stream]
                stream.listener(stream.place, CleaveError.from_failure(output.failure))
                continue
            delta = stream.reply.feed(output)
            if delta.finish_reason:
                self._cancel([output.stream])
            stream.listener(stream.place, delta)
        self._keep_stepping()

    def _guarded(self, work: Callable[[], None]) -> None:
        """Nobody waits for this work's future, so its faults go to the callers whose requests it would strand."""
        try:
            work()
        except Exception as error:
            self._fail_all(_reported(error))

    def _fail_all(self, error: CleaveError) -> None:
        for stream in self._streams.values():
            stream.listener(stream.place, error)
        self._cancel(list(self._streams))

    def _shut_down(self) -> None:
        self._fail_all(Unavailable("The model was closed before the request was finished."))
        self._engine.close()
        del self._engine
        release_memory()


def _reported(error: Exception) -> CleaveError:
    if isinstance(error, CleaveError):
        return error
    reported = CleaveError(f"The engine failed: {type(error).__name__}: {error}")
    reported.__cause__ = error
    return reported
