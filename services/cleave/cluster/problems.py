"""Why a member that sends heartbeats gets no work, or only some."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from cleave.settings import WORKERS
from cleave.v1.cluster_pb2 import Member

# A member that failed a request gets no other for this long. Dead ones have left the registry soon after.
_SUSPICION = 2.0  # seconds
_FAILING_FOR = 6.0  # seconds: longer than a dead or frozen member stays in the registry
_FORGIVEN_AFTER = 30.0  # seconds


@dataclass(frozen=True)
class Problem:
    state: Literal["limited", "unusable"]
    reason: str


class Failures:
    """The members that have failed this gateway's requests."""

    def __init__(self) -> None:
        self._spells: dict[str, tuple[float, float, str]] = {}  # since when, when last, and how

    def note(self, member_id: str, message: str) -> None:
        now = time.monotonic()
        self._spells = {member: spell for member, spell in self._spells.items() if now - spell[1] < _FORGIVEN_AFTER}
        self._spells[member_id] = self._spells.get(member_id, (now,))[0], now, message

    def clear(self, member_id: str) -> None:
        """It has done some work."""
        if member_id in self._spells and member_id not in self.suspects():
            del self._spells[member_id]

    def suspects(self) -> list[str]:
        now = time.monotonic()
        return [member for member, (_, last, _) in self._spells.items() if now - last < _SUSPICION]

    def problem(self, member_id: str) -> Problem | None:
        first, last, message = self._spells.get(member_id, (0.0, 0.0, ""))
        if last - first < _FAILING_FOR or time.monotonic() - last > _FORGIVEN_AFTER:
            return None
        return Problem("unusable", f"Requests keep failing on it: {message} Check its address and the network.")


def kv_fingerprint(worker: Member) -> str:
    """What prefill and decode must have in common. The rest of a fingerprint concerns sampling alone."""
    return worker.fingerprint.partition("+")[0]


def served_context(model_key: str, ready: Iterable[Member]) -> int:
    """The longest of the preprocessors' contexts that a worker has too, or else their shortest."""
    members = [member for member in ready if member.model_key == model_key]
    offered = [member.max_model_len for member in members if member.role == "preprocessor"]
    by_role = {role: [member.max_model_len for member in members if member.role == role] for role in WORKERS}
    most = max(by_role["decode"] or by_role["prefill"] or offered)
    return max((context for context in offered if context <= most), default=min(offered))


def mismatches(members: Sequence[Member], secret_tag: str) -> dict[str, Problem]:
    """By id: the members whose settings do not go with the others'."""
    staying = [member for member in members if not member.draining and member.role != "gateway"]
    ready = [member for member in staying if member.secret_tag == secret_tag]
    keys = {member.model_key for member in ready if member.role == "preprocessor"}
    contexts = {key: served_context(key, ready) for key in keys}
    worked: dict[str, set[str]] = {}  # by deployment: the workers' model keys
    for member in ready:
        if member.role in WORKERS:
            worked.setdefault(member.deployment, set()).add(member.model_key)
    decoding = {(member.model_key, kv_fingerprint(member)) for member in ready if member.role == "decode"}
    decoded = {key for key, _ in decoding}

    def find(member: Member) -> Problem | None:
        key, own = member.model_key, member.max_model_len
        if member.secret_tag != secret_tag:
            return Problem("unusable", "Its --cluster-secret is not the gateway's.")
        if key not in contexts:
            others = any(each.role == "preprocessor" and each.deployment == member.deployment for each in ready)
            if others or (contexts and not member.deployment):
                return Problem("unusable", "No preprocessor has its --model, revision and --deployment.")
            return None
        if member.role == "preprocessor" and member.deployment in worked and key not in worked[member.deployment]:
            return Problem("unusable", "No worker has its --model and revision.")
        if member.role == "preprocessor" and own != contexts[key]:
            return Problem("unusable", f"Its --max-model-len is {own}, and the model is served with {contexts[key]}.")
        if member.role in WORKERS and own < contexts[key]:
            return Problem("limited", f"Its --max-model-len is {own}, not {contexts[key]}: it gets only what fits.")
        if member.role == "prefill" and key in decoded and (key, member.fingerprint) not in decoding:
            return Problem("limited", "No decode worker has its fingerprint: it gets only embeddings.")
        return None

    return {member.peer.id: problem for member in staying if (problem := find(member))}
