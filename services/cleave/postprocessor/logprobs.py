"""Spells out the scores that workers send as the logprobs that clients read."""

from collections.abc import Sequence

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from cleave.v1.decode_pb2 import Scores
from cleave.v1.inference_pb2 import Logprob, Reporting

# JSON has no infinity.
IMPOSSIBLE = -9999.0


class LogprobWriter:
    def __init__(self, token_bytes: Sequence[bytes], reporting: Reporting) -> None:
        self._token_bytes = token_bytes
        self._spelled = reporting.include_logprobs_decode_token or not reporting.HasField(
            "include_logprobs_decode_token"
        )

    def append(self, entries: "RepeatedCompositeFieldContainer[Logprob]", token_id: int, scores: Scores | None) -> None:
        """`scores` is None for a prompt's first token."""
        entry = entries.add(token_id=token_id)
        self._spell(entry, token_id)
        if scores is None:
            return
        entry.logprob, entry.rank = max(IMPOSSIBLE, scores.logprob), scores.rank
        for rank, (top_id, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1):
            self._spell(entry.top.add(token_id=top_id, logprob=max(IMPOSSIBLE, logprob), rank=rank), top_id)

    def _spell(self, entry: Logprob, token_id: int) -> None:
        if self._spelled:
            entry.token_bytes = data = self._token_bytes[token_id]
            # Part of a character reads \xe4, so that such tokens stay distinct where their text is a key.
            entry.token = data.decode(errors="backslashreplace")
