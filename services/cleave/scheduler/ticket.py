"""What a request asks of the scheduler, and what it is given."""

import asyncio
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from cleave.v1.cluster_pb2 import Member

# "decode" still gets a prefill worker, if there is one.
Workers = Literal["decode", "prefill", "both"]

IDLE_CAPACITY = 64  # choices admitted while no worker is up, to wait for one
NEVER_REFUSED = 1 << 40  # as `max_queued`, for a reply that has begun


@dataclass(frozen=True)
class Need:
    workers: Workers
    model_key: str
    tokens: int
    block_hashes: Sequence[bytes] = ()
    fingerprint: str = ""  # empty: any


@dataclass(frozen=True)
class Placement:
    postprocessor: Member | None = None
    decode: Member | None = None
    prefill: Member | None = None

    @property
    def loaded(self) -> tuple[Member | None, Member | None]:
        """The members that carry the request until it ends."""
        return self.postprocessor, self.decode


class Verdict(enum.Enum):
    QUEUED = "queued"
    FULL = "full"
    NOBODY = "nobody"  # admitted, but a service that it needs has no member


@dataclass(eq=False)
class Ticket:
    """A request's claim on a slot, from the queue to its end."""

    name: str  # sorts by arrival, and ends in @ and the gateway's id
    weight: int  # choices
    priority: int
    max_queued: int
    admitted: bool = False
    parked: bool = False  # it waits for a prefill worker, and meanwhile leaves its slots to requests that need none
    placement: Placement = field(default_factory=Placement)
    woken: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def slots(self) -> int:
        return 0 if self.parked else self.weight

    @property
    def refusable(self) -> bool:
        return self.max_queued != NEVER_REFUSED

    @property
    def rank(self) -> tuple[int, str]:
        return self.priority, self.name
