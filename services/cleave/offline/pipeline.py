"""Preprocessor, postprocessor and engine in one process. The engine has a thread of its own."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, islice
from random import Random
from typing import TypeVar

from cleave.adapters.named import with_adapters
from cleave.checkpoint.source import open_checkpoint
from cleave.engine.local import LocalEngine
from cleave.errors import CleaveError, Unavailable
from cleave.offline.adapters import AskedAdapters, OfflineAdapters
from cleave.offline.batch import Task, TaskBatch
from cleave.postprocessor.backlog import Backlog
from cleave.postprocessor.core import Postprocessor
from cleave.postprocessor.stream import ReplyStream
from cleave.preprocessor.core import Preprocessor
from cleave.protocol.replies.fingerprint import system_fingerprint
from cleave.resources.allotment import allot
from cleave.resources.backend import release_memory
from cleave.settings import Settings
from cleave.v1.decode_pb2 import DecodeStart, Output
from cleave.v1.inference_pb2 import Delta, Embedding
from cleave.v1.job_pb2 import Choice

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# Called on the engine's thread with a task's place in its call and a delta of it, or with an error that ends the call.
Listener = Callable[[int, Delta | CleaveError], None]
WHOLE_CALL = -1  # the place of an error that is no one task's
_Pooling = tuple[Sequence[Task], Future[list[Embedding]]]

_BACKLOG_SECONDS = 0.02  # between two steps


@dataclass(eq=False)
class _Submission:
    listener: Listener
    waiting: deque[tuple[int, Task]]  # with their places
    streams: set[int] = field(default_factory=set)


@dataclass(eq=False)
class _OpenChoice:
    id: int
    call: _Submission
    place: int
    request_id: str
    reply: ReplyStream
    end: Callable[[int], None]

    def take(self, output: Output) -> None:
        delta = self.reply.feed(output)
        if delta.finish_reason:
            self.end(self.id)
        self.call.listener(self.place, delta)

    def crash(self, error: Exception) -> None:
        self.end(self.id)
        self.call.listener(self.place, _reported(error))


class Pipeline:
    """Safe to call from any thread. Requests from all callers share the engine's batches."""

    def __init__(self, given: Settings) -> None:
        release_memory()  # of a model that was dropped without being closed
        given = with_adapters(given)
        (settings,) = allot(given, open_checkpoint(given, weights=False, progress=True), [given.tensor_parallel_size])
        for name, reason in given.without_effect(settings).items():
            log.warning("`%s` is accepted but has %s", name, reason)
        checkpoint = open_checkpoint(settings, weights=True, progress=True)
        self.batch_size = settings.max_num_seqs
        self._preprocessor = Preprocessor(settings, checkpoint)
        self._postprocessor = Postprocessor(settings, checkpoint)
        self._seeds = None if settings.seed is None else Random(settings.seed)
        self._stream_ids = count(1)
        self._pooling: deque[_Pooling] = deque()
        self._closed = False
        self._lock = threading.Lock()
        # The rest belongs to this thread, which takes orders between steps.
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="cleave-engine")
        self._streams: dict[int, _OpenChoice] = {}
        self._calls: list[_Submission] = []
        self._backlog = Backlog()
        self._stepping = False
        self._engine = self._submit(lambda: LocalEngine(settings, checkpoint)).result()
        self.adapters = OfflineAdapters(settings, self._engine.check_adapter)

    def batch(self, asked: AskedAdapters = None, prompts: int = 0) -> TaskBatch:
        """It may read the files of the adapters that are `asked` for so many prompts."""
        return TaskBatch(self._preprocessor, self._seeds, self.adapters, self.adapters.each(asked, prompts))

    @contextmanager
    def running(self, tasks: Sequence[Task], listener: Listener) -> Iterator[None]:
        """Generates for the tasks. Leaving the block cancels whatever is unfinished."""
        call = _Submission(listener, deque(sorted(enumerate(tasks), key=lambda pair: pair[1].priority)))
        try:
            self._submit(lambda: self._guarded(lambda: self._begin(call)))
            yield
        finally:
            with suppress(Unavailable):
                self._submit(lambda: self._guarded(lambda: self._cancel(call)))

    def fingerprint(self, task: Task) -> str:
        adapter = task.preparation.shared.adapter.digest
        return system_fingerprint(self._engine.fingerprint, self._preprocessor.fingerprint, adapter)

    def pool(self, tasks: Sequence[Task]) -> Future[list[Embedding]]:
        """For up to `batch_size` tasks. Calls that wait for the engine together share its batches."""
        self._pooling.append((tasks, future := Future[list[Embedding]]()))
        self._submit(self._pool_waiting)
        return future

    async def pooled(self, tasks: Sequence[Task]) -> list[Embedding]:
        results: list[Embedding] = []
        for at in range(0, len(tasks), self.batch_size):
            results += await asyncio.wrap_future(self.pool(tasks[at : at + self.batch_size]))
        return results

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

    def _pool_waiting(self) -> None:
        calls: list[_Pooling] = []
        while self._pooling and sum(len(tasks) for tasks, _ in calls) < self.batch_size:
            if (call := self._pooling.popleft())[1].set_running_or_notify_cancel():
                calls.append(call)
        self._pool(calls)

    def _pool(self, calls: list[_Pooling]) -> None:
        tasks = [task for own, _ in calls for task in own]
        pixels = {digest: item for task in tasks for digest, item in task.preparation.pixels.items()}
        try:
            results = iter(self._engine.embed(map(Task.job, tasks), pixels))
        except Exception as error:
            for call in calls:
                if len(calls) > 1:  # alone, only the one at fault fails
                    self._pool([call])
                else:
                    call[1].set_exception(_reported(error))
        else:
            for own, future in calls:
                future.set_result(list(islice(results, len(own))))

    def _begin(self, call: _Submission) -> None:
        self._calls.append(call)
        self._fill(call)
        self._keep_stepping()

    def _fill(self, call: _Submission) -> None:
        """A started prompt has its own copy of the options, so no more start than keep the engine's batch full."""
        while call.waiting and len(call.streams) < 2 * self.batch_size:
            place, task = call.waiting.popleft()
            try:
                self._start(call, place, task)
            except Exception as error:
                call.listener(place, _reported(error))
                self._cancel(call)

    def _start(self, call: _Submission, place: int, task: Task) -> None:
        job = task.job()
        rules = self._postprocessor.rules(job)
        choices = [Choice(stream=next(self._stream_ids), index=index) for index in range(job.sampling.n)]
        for choice in choices:
            reply = ReplyStream(rules, choice)
            self._streams[choice.stream] = _OpenChoice(choice.stream, call, place, job.request_id, reply, self._end)
            call.streams.add(choice.stream)
        self._engine.start(DecodeStart(job=job, choices=choices, plan=rules.plan), task.preparation.pixels)

    def _end(self, stream_id: int) -> None:
        if stream := self._streams.pop(stream_id, None):
            stream.call.streams.remove(stream_id)
            self._backlog.drop(stream)
            self._engine.cancel(stream_id)

    def _cancel(self, call: _Submission) -> None:
        call.waiting.clear()
        for stream_id in list(call.streams):
            self._end(stream_id)
        with suppress(ValueError):
            self._calls.remove(call)

    def _keep_stepping(self) -> None:
        if (self._streams or self._backlog) and not self._stepping:
            with suppress(Unavailable):
                self._submit(lambda: self._guarded(self._step))
                self._stepping = True

    def _step(self) -> None:
        self._stepping = False
        for output in self._engine.step():
            if (stream := self._streams.get(output.stream)) is None:
                continue
            if output.HasField("failure"):
                stream.crash(CleaveError.from_failure(output.failure))
            else:
                self._backlog.add(stream, output)
        self._backlog.work(_BACKLOG_SECONDS)
        for call in [call for call in self._calls if call.waiting]:
            self._fill(call)
        self._keep_stepping()

    def _guarded(self, work: Callable[[], None]) -> None:
        """Nobody waits for this work's future, so its faults go to the callers whose requests it would strand."""
        try:
            work()
        except Exception as error:
            self._fail_all(_reported(error))

    def _fail_all(self, error: CleaveError) -> None:
        for call in list(self._calls):
            if call.streams or call.waiting:
                call.listener(WHOLE_CALL, error)
            self._cancel(call)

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
