"""What every service needs of its host: a home to keep caches in, and enough open files."""

import errno
import os
import resource
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from cleave.errors import CleaveError, StartupError

SPARE_HOME = f"cleave-home-{os.getuid()}"  # in TMPDIR
_FEWEST_FILES = 256


def provide_home() -> None:
    """Paddle and the hub's client write under ~, and fix the place when they are imported. So this comes first."""
    cache = Path(os.path.expanduser("~/.cache"))  # as it is, for a user without a passwd entry
    if cache.is_absolute() and _can_write(cache):
        return
    if cache.is_absolute() and os.path.isdir(cache / "huggingface") and "XDG_CACHE_HOME" not in os.environ:
        os.environ.setdefault("HF_HOME", str(cache / "huggingface"))  # its models can still be read
    if cache.is_absolute() and _can_write(cache / "cleave"):
        os.environ.setdefault("CLEAVE_CACHE_DIR", str(cache / "cleave"))
    try:
        home = Path(tempfile.gettempdir()) / SPARE_HOME
        home.mkdir(0o700, exist_ok=True)
        found = home.lstat()
    except OSError:
        raise click.ClickException("Neither HOME nor TMPDIR can be written. Set HOME to a folder for caches.") from None
    # It will hold compiled code, and anyone could have made it first.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise click.ClickException(f"HOME cannot be written, and {home} is not private. Set HOME to a folder.")
    os.environ["HOME"] = str(home)


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


@contextmanager
def many_files() -> Iterator[None]:
    """Each client is a socket and each packed matrix a file, and the usual limit is 1,024 (256 on macOS)."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, 10240) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    too_few = StartupError(f"The limit of {limit} open files is too low. Raise `ulimit -n`, say to 65536.")
    if limit < _FEWEST_FILES:
        raise too_few
    try:
        yield
    except (CleaveError, OSError, ImportError) as error:
        cause: BaseException | None = error
        while cause is not None and getattr(cause, "errno", None) != errno.EMFILE:
            cause = cause.__context__
        if cause is None:
            raise
        raise too_few from None
