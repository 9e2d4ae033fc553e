"""One call to a public API, as the dispatcher and the request log know it."""

from dataclasses import dataclass

from cleave.gateway.access import Caller
from cleave.gateway.timeline import Timeline


@dataclass
class Call:
    id: str  # the gateway's own, and never the client's: workers tell requests apart by it
    caller: Caller
    timeline: Timeline | None = None  # once the dispatcher has it
