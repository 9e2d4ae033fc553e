"""Files that are made once and then used by every worker of a host."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cleave.errors import StartupError


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise StartupError(
            f"Cannot write to the cache folder {folder}: {error.strerror or error}. Choose another with --cache-dir."
        ) from error


def make_once(path: Path, is_whole: Callable[[Path], bool], write: Callable[[Path], None]) -> None:
    """Has `write` make the file, unless it is whole already or becomes so while another process holds the lock."""
    if path.exists() and is_whole(path):
        return
    with writing_to(path.parent), (path.parent / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists() and is_whole(path):
            return
        draft = path.parent / "draft"  # one name, so that the next writer clears up after a killed one
        try:
            write(draft)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
