"""Logprobs in their three wire forms: chat's, text completion's, and vLLM's for a prompt."""

import codecs
from collections.abc import Iterable

from cleave.gateway.http.replies.shapes import PromptLogprobs, RankedLogprob, TextLogprobs, TokenLogprob
from cleave.v1.inference_pb2 import Logprob, PromptReport


def token_logprobs(logprobs: Iterable[Logprob]) -> list[TokenLogprob]:
    return [
        {
            "token": entry.token,
            "logprob": entry.logprob,
            "bytes": list(entry.token_bytes),
            "top_logprobs": [
                {"token": top.token, "logprob": top.logprob, "bytes": list(top.token_bytes)} for top in entry.top
            ],
        }
        for entry in logprobs
    ]


def prompt_logprobs(prompt: PromptReport, alternatives: int) -> PromptLogprobs:
    return [_ranked(entry, alternatives) if entry.HasField("logprob") else None for entry in prompt.logprobs]


def _ranked(entry: Logprob, alternatives: int) -> dict[str, RankedLogprob]:
    ranks = [(entry.rank, entry), *enumerate(entry.top[:alternatives], start=1)]
    return {
        str(token.token_id): {"logprob": token.logprob, "rank": rank, "decoded_token": token.token}
        for rank, token in ranks
    }


class TextScores:
    """One choice's logprobs for /v1/completions. It remembers how far into the text the tokens have got."""

    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def render(self, generated: Iterable[Logprob], echoed: PromptReport | None) -> TextLogprobs:
        entries = [] if echoed is None else list(echoed.logprobs)
        offsets = [] if echoed is None else self._place_prompt(entries, echoed.text)
        for entry in generated:
            entries.append(entry)
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(entry.token_bytes))
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob if entry.HasField("logprob") else None for entry in entries],
            "top_logprobs": [self._best(entry) if entry.HasField("logprob") else None for entry in entries],
            "text_offset": offsets,
        }

    def _place_prompt(self, entries: list[Logprob], text: str) -> list[int]:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            piece = self._characters.decode(entry.token_bytes)
            # A BOS token, or the space that a tokenizer puts first, is not in the text.
            written = (form for form in (piece, piece.removeprefix(" ")) if text.startswith(form, self._offset))
            self._offset += len(next(written, ""))
        self._characters.reset()
        self._offset = len(text)
        return offsets

    def _best(self, entry: Logprob) -> dict[str, float]:
        """Where tokens share a spelling the likeliest keeps it, so that the maximum stays the true one."""
        best: dict[str, float] = {}
        for token in (*entry.top[: self._alternatives], entry):
            best.setdefault(token.token, token.logprob)
        return best
