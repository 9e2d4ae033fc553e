"""The names that models are served by, and which of them is the default."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cleave.cluster.ticket import Missing
from cleave.errors import ModelNotFound
from cleave.settings import NO_NAME, Settings
from cleave.v1.cluster_pb2 import Member


@dataclass
class _Revision:
    preprocessors: list[Member]  # as last seen
    member_ids: set[str]
    started: int  # its first member, which may be gone
    until: float = math.inf


def deployment_name(preprocessor: Member) -> str:
    return preprocessor.deployment or preprocessor.model_names[0]


class Catalog:
    """A name goes when its last member leaves. If they died, it stays for as long as requests wait for a service."""

    def __init__(self, settings: Settings) -> None:
        self._default = settings.default_model
        self._patience = settings.recovery_timeout
        self._revisions: dict[str, _Revision] = {}  # by model key, the oldest first

    def replace(self, ready: Sequence[Member], lost: Collection[str]) -> None:
        by_key: dict[str, list[Member]] = {}
        for member in ready:
            by_key.setdefault(member.model_key, []).append(member)
        revisions = {}
        for key, members in by_key.items():
            old = self._revisions.get(key, _Revision([], set(), members[0].started))
            if preprocessors := [member for member in members if member.role == "preprocessor"] or old.preprocessors:
                started = min(old.started, *(member.started for member in members))
                revisions[key] = _Revision(preprocessors, {member.peer.id for member in members}, started)
        now = time.monotonic()
        renewed = {new.preprocessors[0].deployment for key, new in revisions.items() if key not in self._revisions}
        for key, old in self._revisions.items():
            died = old.until < math.inf or not old.member_ids.isdisjoint(lost)
            succeeded = old.preprocessors[0].deployment in renewed
            if key not in revisions and old.until > now and not succeeded and (died or not revisions):
                old.until = min(old.until, now + self._patience)
                revisions[key] = old
        self._revisions = dict(sorted(revisions.items(), key=lambda each: (each[1].started, each[0])))

    def names(self) -> dict[str, Member]:
        """Each name with a preprocessor that has it, or had it. The default is first."""
        now = time.monotonic()
        names: dict[str, Member] = {}
        for revision in self._revisions.values():
            for member in revision.preprocessors if revision.until > now else ():
                names |= {name: member for name in member.model_names if name not in names}
        return {self._default: names[self._default]} | names if self._default in names else names

    def resolve(self, asked: str) -> str:
        """The name of the model that answers a request for `asked`. No other stands in for one that is down."""
        if asked in (names := self.names()):
            return asked
        if not names:
            raise Missing("preprocessor")
        if asked not in (*NO_NAME, self._default):
            raise ModelNotFound(
                f"The model {asked[:200]!r} does not exist. This server has {', '.join(names)}.", param="model"
            )
        if self._default and self._default not in names:
            raise Missing(f"preprocessor for the default model, {self._default},")
        return next(iter(names))

    def deployment_of(self, model_key: str) -> str:
        """Empty if no preprocessor has named it."""
        revision = self._revisions.get(model_key)
        return deployment_name(revision.preprocessors[0]) if revision else ""
