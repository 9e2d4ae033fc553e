"""What a block source does: it says how much of a sequence's KV it should supply, and copies that here."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from cleave.kv.manager import PinnedBlocks
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.job_pb2 import Job
from cleave.v1.prefill_pb2 import Prefilled


class MissingKV(NamedTuple):
    """What a sequence lacks after its worker's own cache: the KV from `computed` on, of all but its last token."""

    job: Job
    token_ids: list[int]
    hashes: list[bytes]  # of its full blocks, from its start
    computed: int
    scored: bool  # the prompt's logprobs are wanted too
    lacks_pixels: bool  # so this worker cannot compute it
    prefill: Peer | None  # the worker that the request was placed on


class BlockSource(ABC):
    @abstractmethod
    def offer(self, missing: MissingKV) -> int:
        """The token up to which it has or would compute the KV, or 0. On the engine's thread, so it must not wait."""

    @abstractmethod
    async def fetch(self, missing: MissingKV, pinned: PinnedBlocks) -> Prefilled:
        """Fills the blocks, after `pinned.vacated`. Nothing may write to them once this has ended in any way."""
