"""What a request asks of the cluster, and what it is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from cleave.v1.cluster_pb2 import Member

# "decode" still gets a prefill worker, if there is one.
Workers = Literal["decode", "prefill", "both"]


@dataclass(frozen=True)
class Need:
    """Slots on one worker: for choices of one prompt, or for some inputs to pool."""

    workers: Workers
    model_key: str
    tokens: int  # to prefill
    length: int  # the context that the slots' worker must have
    slots: int = 1  # at most
    first: int = 0  # the prompt's place in its request
    more: bool = False  # other prompts wait behind it
    block_hashes: Sequence[bytes] = ()
    fingerprint: str = ""  # empty: any

    @property
    def role(self) -> str:
        """Of the worker whose slots it takes."""
        return "prefill" if self.workers == "prefill" else "decode"


@dataclass(frozen=True)
class Placement:
    postprocessor: Member | None = None
    decode: Member | None = None
    prefill: Member | None = None

    @property
    def worker(self) -> Member:
        """The one that has the slots."""
        worker = self.decode or self.prefill
        assert worker is not None
        return worker


@dataclass(eq=False)
class Ticket:
    """A need, from the queue until its last slot is given back."""

    name: str
    claim: "Claim"
    need: Need
    slots: int = 0  # 0 while it waits
    placement: Placement = field(default_factory=Placement)


class Holder(Protocol):
    """The work that a claim is for. `Admission` calls it, between turns of the event loop."""

    def wanted(self) -> Need | None:
        """What to ask for next. It is asked again after each grant and each preemption."""

    def granted(self, ticket: Ticket) -> None: ...

    def preempted(self, ticket: Ticket) -> None:
        """`ticket.slots` has been lowered, and the work that had the others must stop."""

    def fail(self, error: Exception) -> None: ...


@dataclass(eq=False)
class Claim:
    """One request's place among all others. It waits with one ticket at a time, and may hold many."""

    name: str  # sorts by arrival, and ends in @ and the gateway's id
    caller: str
    priority: int
    begun: bool = False  # it has had a slot, so the queue never refuses it
    queued_since: float | None = None
    waiting: Ticket | None = None
    held: dict[str, Ticket] = field(default_factory=dict)
    served: int = 0  # since Redis was last told

    def count(self, *, prompt_tokens: int = 0, generated_tokens: int = 0) -> None:
        """Charges its caller. A generated token costs a worker about twice what a prompt's does."""
        self.served += prompt_tokens + 2 * generated_tokens


class Missing(Exception):
    """A service that the request needs has no member. The argument names it."""
