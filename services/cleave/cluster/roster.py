"""The members as a gateway last knew them: which models they make up, and what each can be asked."""

import logging
import random
import time
from collections import Counter
from collections.abc import Collection

from cleave.cluster.adapters import AdapterNames, NamedAdapter
from cleave.cluster.catalog import Catalog, deployment_name
from cleave.cluster.problems import Failures, Problem, kv_fingerprint, mismatches, served_context
from cleave.cluster.ticket import Missing, Need, Workers
from cleave.errors import ContextLengthExceeded, ModelNotFound, Unavailable
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Member

log = logging.getLogger(__name__)


class Roster:
    def __init__(self, settings: Settings, secret_tag: str) -> None:
        self.members: list[Member] = []
        self.catalog = Catalog(settings)
        self.adapters = AdapterNames()
        self.failures = Failures()
        self._settings = settings
        self._secret_tag = secret_tag
        self._ready: dict[str, list[Member]] = {}
        self._capacities: Counter[str] = Counter()  # by deployment: the slots of its workers
        self._departed: list[tuple[float, Member]] = []  # workers that may be restarting, and since when
        self._mismatches: dict[str, Problem] = {}
        self._reported: dict[str, Problem] = {}

    def replace(self, members: list[Member], lost: Collection[str] = ()) -> None:
        ready = [member for member in members if not member.draining and member.secret_tag == self._secret_tag]
        ids, now = {member.peer.id for member in ready}, time.monotonic()
        self._departed = [(then, old) for then, old in self._departed if now - then < self._settings.recovery_timeout]
        self._departed += [(now, old) for some in self._ready.values() for old in some if old.peer.id not in ids]
        self.members, self._ready, self._mismatches = members, {}, mismatches(members, self._secret_tag)
        # A preprocessor's context decides what is refused, and how long a reply may be. So only one length is used.
        ready = [
            member
            for member in ready
            if member.role != "preprocessor" or member.max_model_len == served_context(member.model_key, ready)
        ]
        self.catalog.replace(ready, lost)
        self._capacities.clear()
        for member in ready:
            self._ready.setdefault(member.role, []).append(member)
            self._capacities[self.catalog.deployment_of(member.model_key)] += member.slots

    def capacity(self, deployment: str) -> int:
        return self._capacities[deployment]

    def problem(self, member_id: str) -> Problem | None:
        return self._mismatches.get(member_id) or self.failures.problem(member_id)

    def report_problems(self) -> None:
        found = {member.peer.id: problem for member in self.members if (problem := self.problem(member.peer.id))}
        for member_id, problem in found.items():
            if member_id not in self._reported:
                log.warning("%s is %s. %s", member_id, problem.state, problem.reason)
        self._reported = found

    def usable(self, role: str, model_key: str = "", fingerprint: str = "") -> list[Member]:
        suspects = self.failures.suspects()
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

    def serves(self, name: str) -> bool:
        """Whether every service that a request for this model needs is up."""
        return any(
            self.slots(member.model_key, "prefill" if member.embeds_only else "decode")
            for member in self._preprocessors(name)
        )

    def names(self) -> dict[str, Member]:
        return self.catalog.names()

    def adapter(self, asked: str) -> NamedAdapter | None:
        return self.adapters.find(asked, self.names())

    def resolve(self, asked: str) -> str:
        """An adapter's name gives its base model's."""
        try:
            return self.catalog.resolve(named.base if (named := self.adapter(asked)) else asked)
        except ModelNotFound as error:
            more = " /v1/models also lists its adapters." if self.adapters.all(self.names()) else ""
            raise ModelNotFound(error.message + more, param=error.param) from None

    def deployment(self, asked: str) -> str:
        """The name of the deployment that a request for `asked` goes to. Empty if there is none now."""
        try:
            name = self.resolve(asked)
        except (Missing, ModelNotFound):
            return ""
        return deployment_name(self.names()[name])

    def preprocessor(self, name: str, workers: Workers = "decode") -> Member:
        """While two revisions have one name, each gets requests in proportion to its slots."""
        if not (members := self._preprocessors(name)):
            raise Missing("preprocessor")
        revisions = Counter(member.model_key for member in members)
        if len(revisions) > 1:
            shares = {key: self.slots(key, workers) / count for key, count in revisions.items()}
            if any(shares.values()):
                return random.choices(members, [shares[member.model_key] for member in members])[0]
        return random.choice(members)

    def superseded(self, preparer: Member, name: str, workers: Workers) -> bool:
        """Whether the jobs of this preprocessor cannot be run, while those of another with the name could."""
        key, others = preparer.model_key, self._preprocessors(name)
        if any(other.model_key == key and other.max_model_len != preparer.max_model_len for other in others):
            return True
        revisions = {member.model_key for member in others}
        if self.slots(key, workers) and (workers != "both" or key in revisions):
            return False
        return any(self.slots(other, workers) for other in revisions - {key})

    def require(self, need: Need) -> None:
        """Raises if no free slot could meet the need. What is `Missing` may come."""
        if need.workers != "decode" and self._without_prefill(need.model_key):
            raise Unavailable(
                "Embeddings and images need a prefill worker, and this model has --prefill 0.", param="model"
            )
        if need.role == "decode" and not self.usable("postprocessor", need.model_key):
            raise Missing("postprocessor for this model")
        if not (workers := self.usable(need.role, need.model_key, need.fingerprint)):
            begun = self.usable(need.role, need.model_key)
            what = "with the fingerprint that this reply began on" if begun else "for this model"
            raise Missing(f"{need.role} worker {what}")
        if not (able := {kv_fingerprint(worker) for worker in workers if worker.max_model_len >= need.length}):
            raise self._too_long(need)
        if need.workers == "both" and not any(
            prefill.fingerprint in able and prefill.max_model_len >= need.tokens
            for prefill in self.usable("prefill", need.model_key)
        ):
            raise Missing("prefill worker, which images need,")

    def _without_prefill(self, model_key: str) -> bool:
        expected = not any(member.without_prefill for member in self.usable("preprocessor", model_key))
        return not expected and not self.usable("prefill", model_key)

    def _too_long(self, need: Need) -> Exception:
        lately = [old for then, old in self._departed if time.monotonic() - then < self._settings.recovery_timeout]
        workers = [each for each in (*self._ready[need.role], *lately) if each.role == need.role]
        largest = max((w for w in workers if w.model_key == need.model_key), key=lambda worker: worker.max_model_len)
        if largest.max_model_len >= need.length:
            return Missing(f"{need.role} worker with a --max-model-len of at least {need.length}")
        return ContextLengthExceeded(
            f"This request needs a context of {need.length} tokens, but the largest {need.role} worker, "
            f"{largest.peer.id}, has --max-model-len {largest.max_model_len}.",
            param="prompt",
        )

    def _preprocessors(self, name: str) -> list[Member]:
        return [member for member in self.usable("preprocessor") if name in member.model_names]
