"""Splits a job's time in a decode worker, up to its first token, into waiting, computing and copying."""

import time
from collections.abc import Callable

from cleave.v1.job_pb2 import Timing


class Stopwatch:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = clock()
        self._admitted: float | None = None
        self._queue = self._transfer = 0.0

    def admitted(self) -> None:
        """The job has its blocks. Only the first call counts."""
        if self._admitted is None:
            self._admitted = self._clock()
            self._queue += self._admitted - self._began

    def fetched(self, began: float, remote: Timing) -> None:
        """Blocks are copied while later chunks compute, so only the time that this does not hide is transfer."""
        self._queue += remote.queue
        self._transfer += max(0.0, self._clock() - began - remote.queue - remote.prefill)

    def read(self) -> Timing:
        prefill = max(0.0, self._clock() - self._began - self._queue - self._transfer)
        return Timing(queue=self._queue, prefill=prefill, transfer=self._transfer)
