"""Logprobs in their three wire forms: chat's, text completion's, and vLLM's for a prompt."""

import codecs
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from cleave.protocol.bodies.generation import ChoicesBody
from cleave.protocol.replies.pieces import Runs, long_list
from cleave.protocol.replies.shapes import PromptLogprobs, RankedLogprob, TextLogprobs, TokenLogprob
from cleave.v1.inference_pb2 import Logprob, PromptReport

_Decoder = codecs.getincrementaldecoder("utf-8")
_PLAIN_RUN = 256  # of items that have no alternatives in them


def token_logprobs(logprobs: Iterable[Logprob]) -> Iterator[TokenLogprob]:
    for entry in logprobs:
        yield {
            "token": entry.token,
            "logprob": entry.logprob,
            "bytes": list(entry.token_bytes),
            "top_logprobs": [
                {"token": top.token, "logprob": top.logprob, "bytes": list(top.token_bytes)} for top in entry.top
            ],
        }


class _Columns(NamedTuple):
    tokens: Runs[str]
    logprobs: Runs[float | None]
    best: Runs[dict[str, float] | None]
    offsets: Runs[int]


class RenderedPrompt:
    """A prompt's report as JSON. When several choices share it, each part is rendered only once."""

    def __init__(self, body: ChoicesBody, scored: int | None, report: PromptReport) -> None:
        """`scored` is the number of alternatives in an echo's `logprobs`."""
        self.text = report.text
        self._report = report
        self._scored = scored or 0
        self._shared = shared = (body.n or 1) > 1
        self._token_ids = Runs(report.token_ids, 16 * _PLAIN_RUN, kept=shared)
        self._ranked = Runs((_ranked(entry, body.prompt_logprobs or 0) for entry in report.logprobs), kept=shared)

    def token_ids(self) -> list[int]:
        return long_list(self._token_ids)

    def logprobs(self) -> PromptLogprobs:
        return long_list(self._ranked)

    @cached_property
    def columns(self) -> _Columns:
        entries = self._report.logprobs
        return _columns(entries, self._scored, _prompt_offsets(entries, self.text), kept=self._shared)


class TextScores:
    """One choice's logprobs for /v1/completions. It remembers how far into the text the tokens have got."""

    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self._offset = 0
        self._characters = _Decoder(errors="replace")

    def render(self, generated: Iterable[Logprob], echoed: RenderedPrompt | None) -> TextLogprobs:
        """`generated` is read once for each column."""
        parts = [_columns(generated, self._alternatives, self._offsets(generated), kept=False)]
        if echoed is not None:
            parts.insert(0, echoed.columns)
            self._offset = len(echoed.text)
        return {
            "tokens": long_list(*(part.tokens for part in parts)),
            "token_logprobs": long_list(*(part.logprobs for part in parts)),
            "top_logprobs": long_list(*(part.best for part in parts)),
            "text_offset": long_list(*(part.offsets for part in parts)),
        }

    def _offsets(self, entries: Iterable[Logprob]) -> Iterator[int]:
        for entry in entries:
            yield self._offset
            self._offset += len(self._characters.decode(entry.token_bytes))


def _columns(entries: Iterable[Logprob], alternatives: int, offsets: Iterable[int], *, kept: bool) -> _Columns:
    return _Columns(
        Runs((entry.token for entry in entries), _PLAIN_RUN, kept=kept),
        Runs((entry.logprob if entry.HasField("logprob") else None for entry in entries), _PLAIN_RUN, kept=kept),
        Runs((_best(entry, alternatives) for entry in entries), kept=kept),
        Runs(offsets, _PLAIN_RUN, kept=kept),
    )


def _ranked(entry: Logprob, alternatives: int) -> dict[str, RankedLogprob] | None:
    if not entry.HasField("logprob"):
        return None
    ranks = [(entry.rank, entry), *enumerate(entry.top[:alternatives], start=1)]
    return {
        str(token.token_id): {"logprob": token.logprob, "rank": rank, "decoded_token": token.token}
        for rank, token in ranks
    }


def _best(entry: Logprob, alternatives: int) -> dict[str, float] | None:
    """Where tokens share a spelling the likeliest keeps it, so that the maximum stays the true one."""
    if not entry.HasField("logprob"):
        return None
    best: dict[str, float] = {}
    for token in (*entry.top[:alternatives], entry):
        best.setdefault(token.token, token.logprob)
    return best


def _prompt_offsets(entries: Iterable[Logprob], text: str) -> Iterator[int]:
    offset, characters = 0, _Decoder(errors="replace")
    for entry in entries:
        yield offset
        piece = characters.decode(entry.token_bytes)
        # A BOS token, or the space that a tokenizer puts first, is not in the text.
        written = (form for form in (piece, piece.removeprefix(" ")) if text.startswith(form, offset))
        offset += len(next(written, ""))
