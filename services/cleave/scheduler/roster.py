"""The members as a gateway last knew them, and placement from those alone while Redis is away."""

import random
import time
from collections import Counter
from collections.abc import Iterable

from cleave.scheduler.ticket import IDLE_CAPACITY, Need, Placement, Workers
from cleave.v1.cluster_pb2 import Member

# A member that failed a request gets no other for this long. Dead ones have left the registry soon after.
_SUSPICION = 2.0  # seconds


class Roster:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self.capacity = IDLE_CAPACITY  # choices that the cluster runs at once
        self._ready: dict[str, list[Member]] = {}
        self._suspects: dict[str, float] = {}

    def replace(self, members: list[Member]) -> None:
        self.members = members
        self._ready = {}
        slots: Counter[str] = Counter()
        for member in members:
            if not member.draining:
                self._ready.setdefault(member.role, []).append(member)
                slots[member.role] += member.slots
        self.capacity = slots["decode"] or slots["prefill"] or IDLE_CAPACITY

    def suspect(self, member_id: str) -> None:
        self._suspects[member_id] = time.monotonic() + _SUSPICION

    def suspects(self) -> Iterable[str]:
        now = time.monotonic()
        self._suspects = {member: until for member, until in self._suspects.items() if until > now}
        return self._suspects.keys()

    def usable(self, role: str, model_key: str = "", fingerprint: str = "") -> list[Member]:
        suspects = self.suspects()
        return [
            member
            for member in self._ready.get(role, ())
            if member.peer.id not in suspects
            and model_key in ("", member.model_key)
            and fingerprint in ("", member.fingerprint)
        ]

    def slots(self, model_key: str, workers: Workers) -> int:
        """The slots for a revision's requests; 0 unless every service that they need is up."""
        if workers == "prefill":
            return sum(member.slots for member in self.usable("prefill", model_key))
        others = ("postprocessor", "prefill") if workers == "both" else ("postprocessor",)
        whole = all(self.usable(role, model_key) for role in others)
        return sum(member.slots for member in self.usable("decode", model_key)) if whole else 0

    def served(self, preprocessor: Member) -> bool:
        return self.slots(preprocessor.model_key, "prefill" if preprocessor.embeds_only else "decode") > 0

    def preprocessor(self, workers: Workers = "decode") -> Member | None:
        """While two revisions of a model are up, each gets requests in proportion to its slots."""
        members = self.usable("preprocessor")
        revisions = Counter(member.model_key for member in members)
        if len(revisions) > 1:
            shares = {key: self.slots(key, workers) / count for key, count in revisions.items()}
            if any(shares.values()):
                return random.choices(members, [shares[member.model_key] for member in members])[0]
        return random.choice(members) if members else None

    def superseded(self, model_key: str, workers: Workers) -> bool:
        """Whether this revision cannot run a request that another could."""
        revisions = {member.model_key for member in self.usable("preprocessor")}
        if self.slots(model_key, workers) and (workers != "both" or model_key in revisions):
            return False
        return any(self.slots(key, workers) for key in revisions - {model_key})

    def place(self, need: Need, load: Counter[str]) -> Placement | None:
        def lightest(members: list[Member]) -> Member | None:
            return min(members, key=lambda member: (load[member.peer.id], random.random()), default=None)

        def prefills(fingerprint: str) -> list[Member]:
            return self.usable("prefill", need.model_key, fingerprint)

        if need.workers == "prefill":
            prefill = lightest(prefills(need.fingerprint))
            return Placement(prefill=prefill) if prefill else None
        decodes = self.usable("decode", need.model_key, need.fingerprint)
        decode = lightest([each for each in decodes if need.workers == "decode" or prefills(each.fingerprint)])
        postprocessor = lightest(self.usable("postprocessor", need.model_key))
        if decode is None or postprocessor is None:
            return None
        return Placement(postprocessor, decode, lightest(prefills(decode.fingerprint)))
