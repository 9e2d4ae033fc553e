"""The thread that owns an engine, so that a step never holds up the event loop and nothing needs a lock."""

import logging
import os
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import Self

log = logging.getLogger(__name__)


class EngineThread:
    """Calls `step` for as long as it returns True, and between two steps whatever was posted, in order."""

    def __init__(self, step: Callable[[], bool]) -> None:
        self._step = step
        self._posted: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = Thread(target=self._run, name="engine", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._posted.put(None)
        self._thread.join()

    def post(self, action: Callable[[], object]) -> None:
        self._posted.put(action)

    def wake(self) -> None:
        self.post(lambda: None)

    def _run(self) -> None:
        try:
            busy = False
            while True:
                # Only what is there now: a flood of orders must not keep the streams from their next step.
                for _ in range(self._posted.qsize() or int(not busy)):
                    if (action := self._posted.get()) is None:
                        return
                    action()
                busy = self._step()
        except BaseException:
            # The event loop would go on sending heartbeats for a worker that computes nothing.
            log.critical("The engine failed, so this worker exits", exc_info=True)
            os._exit(1)
