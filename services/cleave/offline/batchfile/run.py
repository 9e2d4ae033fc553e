"""Answers many lines at once, and writes their results in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator

from cleave.offline.batchfile.backend import Answer, Answering, Backend
from cleave.offline.batchfile.lines import Line
from cleave.offline.batchfile.results import OutputFile

# How far the run may get ahead of a slow line. This bounds its memory, and what a kill makes it do again.
_AHEAD_LINES = 4096
_AHEAD_BYTES = 64 << 20


class BatchRun:
    def __init__(self, lines: Iterator[Line], output: OutputFile, concurrency: int) -> None:
        self._lines = lines
        self._output = output
        self._concurrency = concurrency
        self._window: deque[asyncio.Task[bytes]] = deque()  # the lines that are started and not yet written
        self._running = 0
        self._bytes = 0  # of the running lines, and of the results that wait
        self._answered = asyncio.Event()

    async def run(self, backend: Backend, show: Callable[[], None]) -> None:
        async with backend.answering() as answer:
            try:
                while self._fill(answer):
                    await self._answered.wait()
                    self._answered.clear()
                    self._write()
                    show()
            finally:
                for task in self._window:
                    task.cancel()
                await asyncio.gather(*self._window, return_exceptions=True)

    def _fill(self, answer: Answering) -> bool:
        """Whether any line is left."""
        most = self._concurrency + _AHEAD_LINES
        while self._running < self._concurrency and len(self._window) < most and self._bytes < _AHEAD_BYTES:
            if (line := next(self._lines, None)) is None:
                break
            self._running += 1
            self._bytes += line.size
            self._window.append(asyncio.create_task(self._result(line, answer)))
        return bool(self._window)

    async def _result(self, line: Line, answer: Answering) -> bytes:
        try:
            result = self._output.render(line, Answer.of_error(line.error) if line.error else await answer(line))
        finally:
            self._answered.set()
        self._running -= 1
        self._bytes += len(result) - line.size
        return result

    def _write(self) -> None:
        while self._window and self._window[0].done():
            self._output.write(result := self._window.popleft().result())
            self._bytes -= len(result)
        self._output.flush()
