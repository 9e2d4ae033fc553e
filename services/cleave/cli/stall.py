"""Tells a start that hangs from one that is slow: a slow one computes, reads or writes."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

STALLED_AFTER = 60  # looks, a second apart; counted, not timed, so that a laptop's sleep kills nothing
_SAMPLE_EVERY = 5  # looks
# Seconds on a core, bytes read and bytes written. Timers, probes and these looks stay well below each.
_PROGRESS = (1.0, 16 << 20, 1 << 20)


class Stall:
    """Watches a process together with those that it waits for: its children, and the holder of a cache's lock."""

    def __init__(self, pid: int, patience: int = STALLED_AFTER) -> None:
        self._pid = pid
        self._patience = patience
        self._work: list[float] = [0, 0, 0]
        self._idle = 0

    def look(self) -> bool:
        """Whether it has done next to nothing for too long."""
        self._idle += 1
        if self._idle % _SAMPLE_EVERY:
            return False
        try:
            processes = [psutil.Process(pid) for pid in (self._pid, *_lock_holders(self._pid))]
            processes += [child for process in processes for child in process.children(recursive=True)]
            work = [sum(amounts) for amounts in zip(*map(_work, processes), strict=True)]
        except psutil.Error:  # one has just ended, or is out of sight
            self._idle = 0
        else:
            if any(abs(now - then) >= least for now, then, least in zip(work, self._work, _PROGRESS, strict=True)):
                self._work, self._idle = work, 0
        return self._idle >= self._patience


def _work(process: psutil.Process) -> tuple[float, int, int]:
    seconds = sum(process.cpu_times()[:4])  # with its children's that have ended
    if sys.platform == "linux":
        with suppress(AttributeError):  # a kernel that does not count them
            moved = process.io_counters()
            return seconds, moved.read_chars + moved.read_bytes, moved.write_chars
    return seconds, 0, 0


def _lock_holders(pid: int) -> list[int]:
    """Of the file lock that `pid` waits for. One in another container or on another host cannot be watched."""
    try:
        locks = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
        waits_in = Path(f"/proc/{pid}/wchan").read_text()
    except OSError:
        return []
    # "1: FLOCK ADVISORY WRITE PID ..." holds, and "1: -> FLOCK ADVISORY WRITE PID ..." waits.
    awaited = {words[0] for words in locks if words[1] == "->" and words[5] == str(pid)}
    holders = [int(words[4]) for words in locks if words[0] in awaited and words[1] != "->" and int(words[4]) > 0]
    if not holders and ("lock_inode_wait" in waits_in or "proc_lock" in waits_in):  # the second is NFS's
        raise psutil.AccessDenied
    return holders
