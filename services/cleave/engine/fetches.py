"""Gets an engine's sequences the KV that its own cache lacks, from the block sources. For the engine's thread."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty
from typing import get_args

from cleave.engine.paged import PagedEngine
from cleave.engine.sequence import Sequence
from cleave.kv.sources.base import BlockSource, Fetched, MissingKV, PrefixHolder
from cleave.kv.sources.choice import Reason, SourceChoice
from cleave.kv.sources.fetcher import BlockFetcher, Fetch
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Load, Peer

# A fetch that ends just after a step has begun waits for all of it. So steps wait this share of the last one's time.
_PATIENCE = 0.1


@dataclass
class _Search:
    """For one sequence, since it was last given blocks."""

    admission: int
    sources: list[BlockSource]  # that are yet to be asked
    fetch: Fetch | None = None
    failed: bool = False
    over: bool = False


class Fetches:
    def __init__(self, settings: Settings, engine: PagedEngine, fetcher: BlockFetcher) -> None:
        self._engine = engine
        self._fetcher = fetcher
        self._size = settings.block_size
        self._choice = SourceChoice(engine.rate, settings.block_size, settings.local_prefill_tokens)
        self._searches: dict[Sequence, _Search] = {}
        self._awaited: set[Fetch] = set()  # begun since the last step, and perhaps short
        self._received = Counter({source.name: 0 for source in fetcher.sources})  # blocks
        self._hits = Counter({source.name: 0 for source in fetcher.sources})  # tokens
        self._computed = Counter(dict.fromkeys(get_args(Reason), 0))  # tokens

    def add_to(self, load: Load) -> None:
        """From any thread."""
        load.blocks_received = self._received.total()
        load.hit_tokens.update(self._hits)
        load.fetched_bytes.update({name: n * self._engine.memory.block_bytes for name, n in self._received.items()})
        load.computed_tokens.update(self._computed)

    def seek(self, sequence: Sequence, prefill: Peer | None = None, holder: PrefixHolder | None = None) -> bool:
        """Begins a fetch, if a source that it has not asked since its admission is worth it. Else it is computed."""
        search = self._searches.get(sequence)
        if search is None or search.admission != sequence.admissions:
            search = self._searches[sequence] = _Search(sequence.admissions, self._fetcher.sources)
        kv, tokens, computed = self._engine.kv, sequence.token_ids, sequence.computed
        if search.fetch is not None or search.over or computed >= len(tokens) - 1:
            return search.fetch is not None
        scored, hashes = sequence.reusable < len(tokens) - 1, kv.hashes(sequence)
        blocks = range(computed // self._size, 0 if scored or not hashes else sequence.reusable // self._size)
        missing = MissingKV(sequence.job, tokens, hashes, computed, blocks, scored, bool(sequence.lacking), prefill)
        whole = sequence.room > 0 and not self._engine.overlaps
        missing = missing._replace(holder=holder, whole=whole, lifetime=kv.lifetime)
        offers, reason = self._choice.choose(search.sources, missing, self._engine.scheduler.generating)
        if not offers:
            self._computed["failed" if search.failed else reason] += sequence.remaining
            search.over = True
            return False
        if not offers[-1].source.computes:
            missing = missing._replace(prefill=None)
        search.fetch = Fetch(offers, missing, kv.pin(sequence, max(offer.blocks for offer in offers)), reason)
        self._fetcher.begin(search.fetch)
        if missing.prefill is None:
            self._awaited.add(search.fetch)
        return True

    def forget(self, sequence: Sequence) -> None:
        if (search := self._searches.pop(sequence, None)) and search.fetch is not None:
            self._fetcher.abort(search.fetch)

    def collect(self, then: Callable[[Sequence, Fetch], None]) -> bool:
        """Whether any fetch has ended. Those of sequences that are still here go to `then`, which may `seek` again."""
        deadline, ended = time.monotonic() + _PATIENCE * self._engine.step_seconds, False
        while self._awaited or not self._fetcher.ended.empty():
            try:
                fetch = self._fetcher.ended.get(timeout=max(0, deadline - time.monotonic()))
            except Empty:
                self._awaited.clear()
                break
            self._awaited.discard(fetch)
            ended = True
            if (sequence := self._end(fetch)) is not None:
                then(sequence, fetch)
        return ended

    def _end(self, fetch: Fetch) -> Sequence | None:
        sequence, pinned = fetch.pinned.owner, fetch.pinned
        assert isinstance(sequence, Sequence)
        fetched = fetch.result if isinstance(fetch.result, Fetched) else Fetched(0)
        before = sequence.computed
        self._engine.kv.unpin(pinned, fetched.blocks)
        if fetched.blocks:
            self._received[fetch.asked[-1].name] += fetched.blocks
        if (search := self._searches.get(sequence)) is None:
            return None
        search.fetch, search.sources = None, [source for source in search.sources if source not in fetch.asked]
        search.failed |= fetch.reason == "failed" or isinstance(fetch.result, Exception)
        if fetched.blocks:
            self._hits[fetch.asked[-1].name] += sequence.computed - before
        if (prefilled := fetched.prefilled) is not None:
            self._engine.scheduler.credit(sequence, prefilled.computed_tokens, prefilled.last_state)
            self._engine.kv.kept_elsewhere(sequence, range(prefilled.first_kept, prefilled.kept_until))
        return sequence
