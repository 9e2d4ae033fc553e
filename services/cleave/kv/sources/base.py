"""What a block source does: it says how much of a sequence's KV it may have, and copies that here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from cleave.kv.manager import PinnedBlocks
from cleave.kv.sources.rate import Rate
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.job_pb2 import Job
from cleave.v1.prefill_pb2 import Prefilled


class PrefixHolder(NamedTuple):
    peer: Peer
    depth: int  # it has at least so many of the sequence's leading blocks, or had them


class MissingKV(NamedTuple):
    """What a sequence lacks after its worker's own cache: the KV from `computed` on, of all but its last token."""

    job: Job
    token_ids: Sequence[int]
    hashes: Sequence[bytes]  # of its full blocks, from its start
    computed: int
    blocks: range  # the places of the missing blocks that a cache may supply
    scored: bool = False  # the prompt's logprobs are wanted too, so `blocks` is empty
    lacks_pixels: bool = False  # so this worker cannot compute it
    prefill: Peer | None = None  # the worker that computes what no cache has; else this one does
    holder: PrefixHolder | None = None  # one that is known without the index
    whole: bool = False  # prefill is to run the last token too
    lifetime: float = 0  # of this worker's cache


class Fetched(NamedTuple):
    blocks: int  # how many were filled, from the first that was pinned
    prefilled: Prefilled | None = None  # from a source that computes


class BlockSource(ABC):
    name: ClassVar[str]  # in metrics
    computes: ClassVar[bool] = False  # so it is asked last, and its failure hands the request back to be placed again

    def __init__(self) -> None:
        self.rate = Rate()  # measured by whoever fetches

    def offer(self, missing: MissingKV) -> int:
        """How many blocks it may have, from the first missing one. On the engine's thread, so it must not wait.

        A source that cannot tell at once offers all that a cache could have.
        """
        return len(missing.blocks)

    @abstractmethod
    async def fetch(self, missing: MissingKV, pinned: PinnedBlocks) -> Fetched:
        """Fills all, some or none of the blocks, after `pinned.vacated`. If it raises, none counts.

        Nothing may write to them once this has ended in any way.
        """
