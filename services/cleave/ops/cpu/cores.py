"""The cores that a worker may use, and the board on which the workers that share them say when they are busy."""

import fcntl
import mmap
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from cleave.ops.cpu.instructions import BUSY_UNTIL, DECODES, SEAT_WORDS, SEATS


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def cpu_quota(root: Path = Path("/")) -> tuple[float, str] | None:
    """The tightest cgroup limit on this process, in cores, and the cgroup that sets it."""
    memberships = root / "proc/self/cgroup"
    limits = []
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # In a container the mount begins at the container's own group, whatever its name outside.
        for group in (Path(name), *Path(name).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            if (folder / files[0]).exists():
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    limits.append((int(quota) / int(period), str(group)))
    return min(limits, default=None)


def usable_cores() -> tuple[int, str]:
    """How many cores this process can keep busy, and a name that is equal for processes that draw on the same."""
    cores, quota = allowed_cores(), cpu_quota()
    name = f"{socket.gethostname()} {cores}"
    if quota and quota[0] < len(cores):
        return max(1, int(quota[0])), f"{name} {quota[1]}"
    return len(cores), name


@contextmanager
def seat_on_board(cache_folder: Path, name: str, *, decodes: bool) -> Iterator[tuple[NDArray[np.int64], int]]:
    """The board, and a seat on it. A seat is a locked file, so it comes free however its process ends."""
    folder = cache_folder / "cores" / xxhash.xxh3_64_hexdigest(name.encode())
    folder.mkdir(parents=True, exist_ok=True)
    size = 8 * SEATS * SEAT_WORDS
    with (folder / "seats").open("a+b") as file:
        # Written, not merely sized: on a full disk, touching a mapped hole is SIGBUS.
        file.write(bytes(max(0, size - file.tell())))
        file.flush()
        board = np.frombuffer(mmap.mmap(file.fileno(), size), np.int64).reshape(SEATS, SEAT_WORDS)
    with ExitStack() as held:
        for seat in range(SEATS):  # on a full board, the last seat is shared
            lock = held.enter_context((folder / f"seat-{seat}").open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                lock.close()
        board[seat, BUSY_UNTIL], board[seat, DECODES] = 0, decodes
        yield board, seat
