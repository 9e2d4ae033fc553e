"""The private folder of the disk tier, and how its files are told from anything else that lies there."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zlib import crc32

from cleave.errors import StartupError

_SUFFIX = ".kv"


class BlockFolder:
    """It lies within --kv-disk-dir, whose own permissions and other contents are the operator's."""

    def __init__(self, parent: Path) -> None:
        self.path = Path(os.path.expanduser(parent)).absolute() / "cleave-kv"
        try:
            with self.opened() as folder:
                if not os.access(".", os.W_OK, dir_fd=folder):
                    raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        except OSError as error:
            raise StartupError(f"--kv-disk-dir cannot keep KV in {self.path}: {error.strerror}.") from None

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Its descriptor. It is made and checked each time, as it may be removed or replaced while a worker runs."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            folder = os.open(self.path, flags)
        except FileNotFoundError:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            folder = os.open(self.path, flags)
        try:
            # Whoever can write here decides what the model says.
            if (status := os.fstat(folder)).st_uid != os.geteuid():
                raise OSError(errno.EPERM, f"it belongs to user {status.st_uid}, and this is user {os.geteuid()}")
            if status.st_mode & 0o077:  # as Kubernetes leaves it after applying an fsGroup
                os.fchmod(folder, 0o700)
            yield folder
        finally:
            os.close(folder)


def open_private(folder: int, name: str, flags: int) -> int:
    """Only a plain file: it follows no link, and waits for no pipe."""
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, f"{name} is not a plain file")
    return descriptor


def file_name(key: bytes) -> str:
    """It ends in a checksum of its start, which no name of another program's does by chance."""
    return f"{key.hex()}{crc32(key):08x}{_SUFFIX}"


def own_files(folder: int) -> Iterator[tuple[str, os.stat_result]]:
    """Those that a worker has written, whatever its model or release."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(ValueError, FileNotFoundError):  # not hexadecimal, or removed just now
                if entry.name == file_name(bytes.fromhex(entry.name[:32])) and entry.is_file(follow_symlinks=False):
                    yield entry.name, entry.stat(follow_symlinks=False)
