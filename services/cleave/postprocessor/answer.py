"""Splits what a model writes outside its reasoning into the answer's text and tool calls."""

import re
from functools import cache

import xxhash

from cleave.postprocessor.calls import WHITESPACE, CallReader
from cleave.postprocessor.stops import StopMatcher
from cleave.text.forms import CALL_CLOSE, CALL_OPEN, ERNIE_X1, RESPONSE_CLOSE, RESPONSE_OPEN
from cleave.v1.inference_pb2 import ToolCall
from cleave.v1.job_pb2 import Job

_GAP = r"\s{0,8}"  # bounded, because held text is searched again with each token


def answer_markers(job: Job) -> tuple[str, ...]:
    """The markers that may come in this job's answer."""
    calls = (CALL_OPEN, CALL_CLOSE) if job.HasField("tool_use") else ()
    return (*calls, RESPONSE_OPEN, RESPONSE_CLOSE) if job.reasoning.parser == ERNIE_X1 else calls


@cache
def _pattern(markers: tuple[str, ...], *, constrained: bool) -> re.Pattern[str]:
    """Matches a marker, or as the group `held` what may yet become one at the end of the text."""
    whole, held = [re.escape(marker) for marker in markers], _beginnings(*markers)
    if constrained and RESPONSE_CLOSE in markers:
        # A format's own text may hold this marker, so it is one only before a call or the reply's end.
        closing = whole.pop(markers.index(RESPONSE_CLOSE))
        held.append(closing + _GAP)
        if CALL_OPEN in markers:
            whole.append(f"{closing}(?={_GAP}{re.escape(CALL_OPEN)})")
            held += [closing + _GAP + beginning for beginning in _beginnings(CALL_OPEN)]
    return re.compile(rf"{'|'.join(whole)}|(?P<held>{'|'.join(held)})\Z")


def _beginnings(*markers: str) -> list[str]:
    return sorted({re.escape(marker[:k]) for marker in markers for k in range(1, len(marker))})


class _Spacing:
    """Drops the whitespace that only sets markers apart, and puts the rest of the text through the stops.

    Dropped is whitespace between two markers, blank lines between a marker and the answer's start, and whitespace
    around a marker at the answer's end. The first line's indentation stays.
    """

    def __init__(self, stops: StopMatcher) -> None:
        self._stops = stops
        self._started = False
        self._trailing: list[str] = []  # has passed the stops
        self._after_marker: list[str] | None = None  # None once text has followed the last marker

    def add(self, text: str) -> str:
        if self._after_marker is not None:
            body = text.lstrip(WHITESPACE)
            self._after_marker.append(text[: len(text) - len(body)])
            if not body:
                return ""
            gap, self._after_marker = "".join(self._after_marker), None
            text = (gap if self._started else gap.rpartition("\n")[2]) + body
        return self._hold_trailing(self._stops.add(text))

    def marker(self) -> str:
        text = self._hold_trailing(self._stops.flush())
        self._after_marker = []
        if not self._started:
            self._trailing.clear()
        return text

    def flush(self) -> str:
        text = "" if self._after_marker is not None else "".join(self._trailing) + self._stops.flush()
        self._trailing.clear()
        self._after_marker = None
        return text

    def _hold_trailing(self, text: str) -> str:
        body = text.rstrip(WHITESPACE)
        trailing = text[len(body) :]
        if body:
            self._started = True
            if self._trailing:
                body = "".join(self._trailing) + body
                self._trailing.clear()
        if trailing:
            self._trailing.append(trailing)
        return body


class MarkedAnswer:
    """An answer that may have markers in or around it. Each method returns the text that it releases."""

    def __init__(self, job: Job, choice: int, stops: StopMatcher, names: frozenset[str], *, constrained: bool) -> None:
        # The pieces of calls since the list was last emptied.
        self.calls: list[ToolCall] = []
        self.call_count = 0
        # A second call has begun where only one is allowed.
        self.surplus_call = False
        self._id_seed = f"{job.request_id}/{job.prompt_index}/{choice}"
        self._names = names
        self._parallel = job.tool_use.parallel
        self._stops = stops
        self._spacing = _Spacing(stops)
        if job.reasoning.parser == ERNIE_X1 and not job.continues_text:
            # The prompt ends at a marker, and what stands between that and <response> is no answer to stop in.
            self._spacing.marker()
        markers = answer_markers(job)
        self._pattern = _pattern(markers, constrained=constrained) if markers else None
        self._held = ""  # the beginning of a marker
        self._in_response = False
        self._reader: CallReader | None = None
        self._announced = False  # the last call's name has been sent, and its closing marker has not come

    def add(self, text: str) -> str:
        if self._pattern is None or not (self._reader or self._held or "<" in text):
            return self._spacing.add(text)
        text, self._held = self._held + text, ""
        out = ""
        while text and not self._stops.found and not self.surplus_call:
            if self._reader:
                released, text = self._read_call(self._reader, text)
                out += released
            elif found := self._pattern.search(text):
                out += self._spacing.add(text[: found.start()])
                text = text[found.end() :]
                if found["held"]:
                    self._held = found[0]
                elif not self._stops.found:
                    out += self._cross(found[0])
            else:
                return out + self._spacing.add(text)
        return out

    def reasoning_marker(self) -> str:
        text = self._give_up()
        return text if self._stops.found else text + self._spacing.marker()

    def flush(self) -> str:
        text = ""
        if self._held.startswith(RESPONSE_CLOSE):
            self._held = self._held.removeprefix(RESPONSE_CLOSE)
            text = self._cross(RESPONSE_CLOSE)
        return text + self._give_up() + self._spacing.flush()

    def _give_up(self) -> str:
        """Half a marker, or a call that never got as far as its arguments, is text."""
        text, self._held = self._held, ""
        if self._reader and not self._announced:
            text, self._reader = CALL_OPEN + self._reader.text(), None
        return "" if self._stops.found else self._spacing.add(text)

    def _cross(self, marker: str) -> str:
        if marker == RESPONSE_CLOSE:
            self._in_response = False
        elif self._in_response or (marker == CALL_CLOSE and not self._announced):
            return self._spacing.add(marker)
        elif marker == RESPONSE_OPEN:
            self._in_response = True
        elif marker == CALL_OPEN:
            if self._parallel or not self.call_count:
                self._reader, self._announced = CallReader(self._names), False
                return ""
            self.surplus_call = True
        self._announced = False
        return self._spacing.marker()

    def _read_call(self, reader: CallReader, text: str) -> tuple[str, str]:
        """The text released, and what is left of `text` after the call."""
        rest = reader.add(text)
        out = ""
        if reader.name and not self._announced:
            call_id = "call_" + xxhash.xxh3_128_hexdigest(f"{self._id_seed}/{self.call_count}".encode())[:24]
            self.calls.append(ToolCall(index=self.call_count, id=call_id, name=reader.name))
            self.call_count += 1
            self._announced = True
            out = self._spacing.marker()
        if arguments := reader.take_arguments():
            if not self.calls:
                self.calls.append(ToolCall(index=self.call_count - 1))
            self.calls[-1].arguments += arguments
        if rest is None:
            return out, ""
        if not reader.name:
            out = self._give_up()
        self._reader = None
        return out, rest
