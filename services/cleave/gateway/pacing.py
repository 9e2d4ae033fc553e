"""Work on a bulky request gives way to small ones that wait for their first token.

Each pass over 30 MB holds the GIL for tens of milliseconds, and a small request needs the event loop some twenty times.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator

from cleave.gateway.call import Call

BULKY = 1 << 20  # bytes
_URGENT_SECONDS = 1.0  # after that a call waits for something else
_BYTES_PER_SECOND = 100e6  # so that a pause is at most a few times as long as the pass that follows it
_POLL_SECONDS = 0.002

_recent: deque[Call] = deque(maxlen=32)  # one for the process, as the GIL is


def watch(call: Call) -> None:
    _recent.append(call)


def give_way(size: int) -> None:
    """For a thread, before a pass over `size` bytes."""
    for seconds in _pauses(size):
        time.sleep(seconds)


async def give_way_on_loop(size: int) -> None:
    for seconds in _pauses(size):
        await asyncio.sleep(seconds)


def _pauses(size: int) -> Iterator[float]:
    deadline = time.monotonic() + size / _BYTES_PER_SECOND
    if size > BULKY:
        yield _POLL_SECONDS  # lets a call in that has only just arrived
        while time.monotonic() < deadline and any(map(_urgent, tuple(_recent))):
            yield _POLL_SECONDS


def _urgent(call: Call) -> bool:
    answered = call.ended or (call.timeline is not None and call.timeline.ttft is not None)
    return not answered and call.size <= BULKY and time.monotonic() - call.began < _URGENT_SECONDS
