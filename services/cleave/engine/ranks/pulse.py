"""How ranks notice one another's death or freeze: rank 0 pings, and a thread of each follower answers.

A ping holds the number of ticks after which rank 0's silence means that it is frozen, or 0. An answer is empty, or
else says why the follower is about to end. Silence is counted in ticks, not on the clock, so that a whole machine
that was paused goes on.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

TICK_SECONDS = 0.25
SERVING_TICKS = 20
LOADING_TICKS = 480  # importing Paddle and compiling kernels keep the GIL for long


class Pinger:
    def __init__(self, pulses: Sequence[Connection]) -> None:
        self._pulses = pulses  # from rank 1 on
        self._silences = [0] * len(pulses)

    def tick(self, patience: int, *, watched: bool) -> tuple[int, str] | None:
        """The rank that is lost, if any, and what is known of why. With `watched`, they may end a frozen rank 0."""
        for index, pulse in enumerate(self._pulses):
            try:
                while pulse.poll():
                    self._silences[index] = 0
                    if words := pulse.recv_bytes():
                        return index + 1, f"failed: {words.decode(errors='replace')}"
            except (EOFError, OSError):
                return index + 1, ""
            if self._silences[index] <= SERVING_TICKS:  # or unread pings would fill the socket
                with suppress(OSError):  # the next tick hears why
                    pulse.send_bytes(bytes([watched * SERVING_TICKS]))
            self._silences[index] += 1
            if self._silences[index] > patience:
                return index + 1, f"has not answered for {patience * TICK_SECONDS:.0f} s."
        return None


def answer_pings(pulse: Connection, leader: int) -> NoReturn:
    """Ends this process when rank 0 dies, and both when it freezes."""
    patience = silence = 0
    with suppress(EOFError, OSError):
        while not 0 < patience < silence:
            silence += 1
            if pulse.poll(TICK_SECONDS):
                (patience,), silence = pulse.recv_bytes(), 0
                pulse.send_bytes(b"")
        if os.getppid() == leader:
            os.kill(leader, signal.SIGKILL)
    os._exit(1)


def say_last(pulse: Connection, words: str) -> None:
    with suppress(OSError):
        pulse.send_bytes(words.encode()[-4000:])  # short enough for one write, beside the answering thread's
