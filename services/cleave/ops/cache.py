"""Files that are made once and then used by every worker of a host. Each ends in a checksum."""

import fcntl
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from cleave.errors import StartupError

_DIGEST_BYTES = 16
# Bytes. Linux caches a file in pieces as large as its writes, and a step reads huge pages much faster than small ones.
_HUGE_PAGE = 2 << 20

Make = Callable[[], Iterable[bytes | memoryview]]


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(
            f"Cannot write to the cache folder {folder}: {error.strerror or error}. Choose another with --cache-dir."
        ) from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def make_once(path: Path, make: Make) -> memoryview:
    """Maps the file, which is first written from `make` unless it is whole or another process makes it so."""
    if (content := _map_checked(path)) is not None:
        return content
    with locked(path.parent):
        if (content := _map_checked(path)) is None:
            _write(path, make)
            if (content := _map_checked(path)) is None:
                raise OSError("what was written does not read back")
        return content


def _checksum(path: Path) -> xxhash.xxh3_128:
    """It begins with the file's name, so a whole file in another's place counts as damaged."""
    return xxhash.xxh3_128(f"{path.parent.name}/{path.name}".encode())


def _map_checked(path: Path) -> memoryview | None:
    try:
        file = path.open("rb")
    except (FileNotFoundError, PermissionError):
        return None
    with file:
        if os.fstat(file.fileno()).st_size <= _DIGEST_BYTES:
            return None
        # Paddle takes only writable memory. Nothing writes to it, so the pages stay shared.
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    content, checksum = memoryview(mapping)[:-_DIGEST_BYTES], _checksum(path)
    checksum.update(content)
    return content if checksum.digest() == mapping[-_DIGEST_BYTES:] else None


def _write(path: Path, make: Make) -> None:
    unfinished = path.parent / "draft"  # one name, so that the next writer clears up after a killed one
    checksum, unwritten = _checksum(path), bytearray()
    try:
        with unfinished.open("wb") as file:
            for piece in make():
                checksum.update(piece)
                unwritten += piece
                while len(unwritten) >= _HUGE_PAGE:
                    file.write(unwritten[:_HUGE_PAGE])
                    del unwritten[:_HUGE_PAGE]
            file.write(unwritten + checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
