"""Splits what a model writes outside its reasoning into the answer's text and tool calls."""

import orjson
import xxhash

from cleave.formats.choice import CALLS, REASONINGS, frame_of
from cleave.formats.parser import AnswerParser, Syntax
from cleave.formats.reader import WHITESPACE, Finding
from cleave.postprocessor.stops import StopMatcher
from cleave.v1.inference_pb2 import ToolCall
from cleave.v1.job_pb2 import Job, JobReasoning


def answer_syntax(job: Job) -> Syntax:
    use = job.tool_use
    calls = CALLS[use.parser] if job.HasField("tool_use") else None
    frame = frame_of(REASONINGS[job.reasoning.parser], calls)
    return Syntax(frame, calls, frozenset(use.names), orjson.loads(use.types or "{}"), bool(job.grammar))


class _Spacing:
    """Drops the whitespace that only sets markers apart, and puts the rest of the text through the stops.

    Dropped is whitespace between two markers, blank lines between a marker and the answer's start, and whitespace
    around a marker at the answer's end. The first line's indentation stays.
    """

    def __init__(self, stops: StopMatcher, *, started: bool) -> None:
        self._stops = stops
        self._started = started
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

    def __init__(self, job: Job, choice: int, stops: StopMatcher, syntax: Syntax) -> None:
        # The pieces of calls since the list was last emptied.
        self.calls: list[ToolCall] = []
        self.call_count = 0
        # The model has handed the turn over, or has begun a second call where only one is allowed.
        self.over = False
        self._id_seed = f"{job.request_id}/{job.prompt_index}/{choice}"
        self._use = job.tool_use
        self._syntax = syntax
        self._stops = stops
        self._parser = AnswerParser(syntax) if syntax.markers else None
        self._from_prompt = 0  # characters that the parser holds, and that are not the reply's to give
        if self._parser:
            self._parser.reader.reasoned = job.reasoning.state == JobReasoning.OPEN or bool(job.answer_start)
        begun = self._parser.add(job.answer_start) if self._parser and job.answer_start else []
        started = bool(self._parser and self._parser.reader.answered)
        self._spacing = _Spacing(stops, started=started)
        spaced = syntax.frame.markers or REASONINGS[job.reasoning.parser].newline
        if spaced and not started and (begun or not job.continues_text):
            # The prompt ends at a marker, and what stands between that and the next is no answer to stop in.
            self._spacing.marker()
        if self._parser:
            if self._parser.reader.calling:  # the prompt ends in a call, which the reply gives whole
                self._release(begun[max(at for at, (event, _) in enumerate(begun) if event is Finding.CALL) :])
            self._from_prompt = self._parser.reader.unsettled

    def add(self, text: str) -> str:
        return self._release(self._parser.add(text)) if self._parser else self._spacing.add(text)

    def reasoning_marker(self) -> str:
        if self._parser:
            self._parser.reader.reasoned = True
        return self._spacing.marker()

    def flush(self) -> str:
        """All the text that is held, since an image comes next."""
        if not self._parser or self._parser.reader.calling or not self._parser.reader.unsettled:
            return self._spacing.flush()
        text, self._parser = self.finish(cut=False), AnswerParser(self._syntax)
        return text

    def finish(self, *, cut: bool) -> str:
        return (self._release(self._parser.finish(cut=cut)) if self._parser else "") + self._spacing.flush()

    def _release(self, events: list[tuple[Finding, str]]) -> str:
        out = []
        for event, text in events:
            if self._stops.found or self.over:
                break
            if event is Finding.TEXT:
                out.append(self._spacing.add(text[self._from_prompt :]))
                self._from_prompt = max(self._from_prompt - len(text), 0)
                continue
            self._from_prompt = 0
            if event is Finding.ARGUMENTS:
                self._add_arguments(self._stops.shown(text))
                continue
            out.append(self._spacing.marker())
            self.over = event is Finding.END or (
                event is Finding.CALL and bool(self.call_count) and not self._use.parallel
            )
            if event is Finding.CALL and not self.over:
                self._begin_call(text)
        return "".join(out)

    def _begin_call(self, name: str) -> None:
        assert self._syntax.calls
        digest = xxhash.xxh3_128_hexdigest(f"{self._id_seed}/{self.call_count}".encode())
        call_id = self._syntax.calls.new_id(digest, name, self._use.earlier_calls + self.call_count)
        self.calls.append(ToolCall(index=self.call_count, id=call_id, name=name))
        self.call_count += 1

    def _add_arguments(self, piece: str) -> None:
        if piece:
            if not self.calls:
                self.calls.append(ToolCall(index=self.call_count - 1))
            self.calls[-1].arguments += piece
