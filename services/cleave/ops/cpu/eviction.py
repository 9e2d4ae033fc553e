"""Removes the folders of packed weights that were used longest ago, and never one that a worker holds."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cleave.checkpoint.progress import readable
from cleave.ops.cache import locked

_OURS = "[0-9a-f]" * 32  # --cache-dir may name a folder that has other things in it
_USERS = "users"  # each has a shared lock on this file, which goes however its process ends

log = logging.getLogger(__name__)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps it from eviction. Its modification time is that of its last use."""
    with ExitStack() as held:
        with locked(folder.parent):
            folder.mkdir(exist_ok=True)
            fcntl.flock(held.enter_context((folder / _USERS).open("a+")), fcntl.LOCK_SH)
            os.utime(folder)
        yield
        with suppress(OSError):
            os.utime(folder)


def evict(root: Path, limit: int) -> None:
    """Until the folders in `root` take at most `limit` bytes, or all that are left are held."""
    with locked(root):
        sizes = {folder: _size(folder) for folder in sorted(root.glob(_OURS), key=os.path.getmtime)}
        excess = sum(sizes.values()) - limit
        for folder, size in sizes.items():
            if excess > 0 and _remove(folder):
                log.info("Removed %s of packed weights that no worker uses: %s", readable(size), folder)
                excess -= size


def _size(folder: Path) -> int:
    size = 0
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):  # a file that has just been finished and renamed
            size += path.stat().st_size
    return size


def _remove(folder: Path) -> bool:
    try:
        with suppress(FileNotFoundError), (folder / _USERS).open("r+") as users:
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
    except OSError:  # held, or another user's
        return False
    return True
