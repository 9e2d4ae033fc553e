"""The thread that owns an engine, so that a step never holds up the event loop and nothing needs a lock."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue
from threading import Event, Thread
from typing import Self

log = logging.getLogger(__name__)

_LOOKS = 10  # within one timeout


class EngineThread:
    """Calls `step` for as long as it returns True, and between two steps whatever was posted, in order.

    If that raises, or one call takes over `timeout` seconds, the process exits: its event loop would go on sending
    heartbeats for a worker that computes nothing.
    """

    def __init__(self, step: Callable[[], bool], timeout: float = 0) -> None:
        self._step = step
        self._timeout = timeout  # 0: none
        self._call: int | None = None  # the number of the one in progress
        self._ended = Event()
        self._posted: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = Thread(target=self._run, name="engine", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        if self._timeout:
            Thread(target=self._watch, name="engine watch", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._posted.put(None)
        self._thread.join()
        self._ended.set()

    def post(self, action: Callable[[], object]) -> None:
        self._posted.put(action)

    def wake(self) -> None:
        self.post(lambda: None)

    def _run(self) -> None:
        try:
            busy, calls = False, count()
            while True:
                # Only what is there now: a flood of orders must not keep the streams from their next step.
                for _ in range(self._posted.qsize() or int(not busy)):
                    self._call = None
                    if (action := self._posted.get()) is None:
                        return
                    self._call = next(calls)
                    action()
                self._call = next(calls)
                busy = self._step()
        except BaseException:
            log.critical("The engine failed, so this worker exits", exc_info=True)
            os._exit(1)

    def _watch(self) -> None:
        """Counts its looks, not the clock, so that a process which was suspended is not taken for stuck."""
        seen, looks = None, 0
        while not self._ended.wait(self._timeout / _LOOKS):
            call = self._call
            seen, looks = call, looks + 1 if call is not None and call == seen else 0
            if looks >= _LOOKS:
                where = "".join(traceback.format_stack(sys._current_frames().get(self._thread.ident or 0)))
                log.critical("A step has outlasted --step-timeout %g, so this worker exits:\n%s", self._timeout, where)
                os._exit(1)
