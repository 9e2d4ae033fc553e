"""A worker's kernel threads. They are asleep unless a program runs, and never need the GIL."""

import threading
import time
import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from cleave.ops.cpu.cores import seat_on_board, usable_cores
from cleave.ops.cpu.instructions import HELP, RUN, SCRATCH_FLOATS, START, STOP, THREAD_WORDS, TeamRecord
from cleave.ops.cpu.library import Entry
from cleave.ops.cpu.memory import Region
from cleave.ops.paddle_tensors import writable


class Team:
    """Its threads end, and its seat comes free, when it is no longer referred to."""

    def __init__(self, entry: Entry, cache_folder: Path, threads: int | None, *, decodes: bool) -> None:
        cores, name = usable_cores()
        threads = threads or cores
        held = ExitStack()
        weakref.finalize(self, held.close)
        board, seat = held.enter_context(seat_on_board(cache_folder, name, decodes=decodes))
        state = Region.allocate(2 * (threads + 1) * THREAD_WORDS)
        writable(state.owner)[:] = 0
        scratch = Region.allocate(threads * SCRATCH_FLOATS)
        self._entry = entry
        self._record = Region.of_record(
            TeamRecord(
                threads,
                max(cores, threads),
                state,
                scratch,
                Region.holding(board, np.int64),
                seat,
                time.CLOCK_MONOTONIC,
            )
        )
        _command(entry, START, self._record)
        held.callback(_command, entry, STOP, self._record)
        for thread in range(1, threads):
            arguments = (entry, HELP, self._record, thread)
            threading.Thread(target=_command, args=arguments, name=f"kernels-{thread}", daemon=True).start()

    def run(self, program: Region, instructions: int) -> None:
        """One caller at a time."""
        self._entry(RUN, self._record.address, program.address, instructions)


def _command(entry: Entry, command: int, record: Region, argument: int = 0) -> None:
    entry(command, record.address, argument, 0)
