"""Progress through some bytes: a bar on a terminal, and plain log lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import ByteSize
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

Advance = Callable[[int], None]

_SECONDS_BETWEEN_LINES = 5.0


def readable(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


@contextmanager
def show_progress(title: str, total: int, *, bar: bool = True) -> Iterator[Advance]:
    """Gives a function to call with each number of bytes done."""
    if not (bar and sys.stderr.isatty()):
        log.info("%s (%s)", title, readable(total))
        yield _Lines(title, total).advance
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(True), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total)
        yield lambda size: progress.advance(task, size)


class _Lines:
    def __init__(self, title: str, total: int) -> None:
        self._title, self._total = title, max(total, 1)
        self._done = 0
        self._due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def advance(self, size: int) -> None:
        self._done = min(self._done + size, self._total)
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info("%s: %d%% of %s", self._title, 100 * self._done // self._total, readable(self._total))
