"""Whether to fetch a sequence's missing KV, send it to prefill or compute it here, by measured rates."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from cleave.kv.sources.base import BlockSource, MissingKV
from cleave.kv.sources.rate import Rate

# Why a worker computes prompt tokens.
Reason = Literal["miss", "short", "quicker", "failed", "logprobs"]


class Offer(NamedTuple):
    source: BlockSource
    blocks: int


class SourceChoice:
    """`computing` is the rate of this worker's own steps. What has not been measured is tried."""

    def __init__(self, computing: Rate, block_size: int, local_prefill_tokens: int) -> None:
        self._computing = computing
        self._block_size = block_size
        self._local_tokens = local_prefill_tokens

    def choose(self, sources: Iterable[BlockSource], missing: MissingKV, streams: int) -> tuple[list[Offer], Reason]:
        """The offers to try, in order, and why what none delivers is computed here, where it holds up `streams`."""
        ranked: list[tuple[bool, float, Offer]] = []
        reason: Reason = "logprobs" if missing.scored else "miss"
        for source in sources:
            if (blocks := source.offer(missing)) <= 0:
                continue
            tokens = blocks * self._block_size
            there, here = source.rate.seconds(tokens), self._computing.at_most(tokens)
            forced = missing.lacks_pixels or (source.computes and not self._local_tokens)
            if not forced and source.computes and len(missing.token_ids) - 1 - missing.computed <= self._local_tokens:
                reason = "short"
            elif not forced and there is not None and here is not None and there > here * (1 + streams):
                reason = "quicker"
            else:
                ranked.append((source.computes, (there or 0) / tokens, Offer(source, blocks)))
        return [offer for *_, offer in sorted(ranked, key=lambda each: each[:2])], reason
