"""One round of the controller: lead, look, decide, act, and say why."""

import logging
import time
from collections.abc import Sequence

from cleave.controller.api import ApiFailed, Kubernetes
from cleave.controller.election import Election
from cleave.controller.policy import Decision, Policy
from cleave.controller.settings import ControllerSettings
from cleave.controller.survey import Survey
from cleave.v1.cluster_pb2 import Member

log = logging.getLogger(__name__)

STALE, LIMITED = "LoadUnknown", "ScalingLimited"  # the reasons of warning Events
_REMINDER = 600  # seconds between Events about one lasting trouble


class Scaler:
    def __init__(self, settings: ControllerSettings, policy: Policy, api: Kubernetes, election: Election) -> None:
        self.troubles: dict[str, str] = {}  # by role, the reason of its warning Event, while it lasts
        self.replicas: dict[str, int] = {}  # by role, while leading
        named = {"prefill": settings.prefill_deployment, "decode": settings.decode_deployment}
        self._deployments = {role: name for role, name in named.items() if name}
        self._policy = policy
        self._api = api
        self._election = election
        self._warned: dict[tuple[str, str], float] = {}

    def step(self, members: Sequence[Member] | None) -> None:
        try:
            self._election.campaign()
            if self._election.leading:
                self._scale(members)
            else:
                self._forget()
        except ApiFailed as error:
            log.warning("Holding still, because a call to Kubernetes failed: %s", error)
            self._forget()

    def _forget(self) -> None:
        self._policy.forget()
        self.troubles, self.replicas = {}, {}

    def _scale(self, members: Sequence[Member] | None) -> None:
        survey = Survey({role: self._api.workload(name) for role, name in self._deployments.items()}, members)
        fleets = {role: survey.fleet(role) for role in self._deployments}
        decisions = self._policy.decide(time.monotonic(), fleets)
        troubles = {}
        for role, decision in decisions.items():
            if decision.replicas != fleets[role].replicas:
                self._resize(role, fleets[role].replicas, decision, survey)
            if staleness := decision.reason if decision.unsure else survey.staleness(role):
                troubles[role] = self._warn(role, STALE, f"Holding at {decision.replicas}: {staleness}.")
            elif decision.short:
                troubles[role] = self._warn(role, LIMITED, f"Held to {decision.replicas}: {decision.reason}.")
        self.troubles = troubles
        self.replicas = {role: decision.replicas for role, decision in decisions.items()}

    def _resize(self, role: str, present: int, decision: Decision, survey: Survey) -> None:
        if decision.replicas < present:
            for pod, cost in survey.costs(role, decision.replicas).items():
                self._renew()
                self._api.set_cost(pod, cost)
        self._renew()
        self._api.scale(self._deployments[role], decision.replicas)
        message = f"Scaled {role} from {present} to {decision.replicas}: {decision.reason}."
        log.info("%s", message)
        self._record(role, "ScaledUp" if decision.replicas > present else "ScaledDown", message, warning=False)

    def _renew(self) -> None:
        """Marking hundreds of pods can outlast a term."""
        if not self._election.leading:
            self._election.campaign()
        if not self._election.leading:
            raise ApiFailed("another controller has taken the Lease")

    def _warn(self, role: str, reason: str, message: str) -> str:
        if time.monotonic() >= self._warned.get((role, reason), -_REMINDER) + _REMINDER:
            self._warned[role, reason] = time.monotonic()
            log.warning("%s: %s", role, message)
            self._record(role, reason, message, warning=True)
        return reason

    def _record(self, role: str, reason: str, message: str, *, warning: bool) -> None:
        try:
            self._api.record(self._deployments[role], reason, message, warning=warning)
        except ApiFailed as error:
            log.warning("An Event could not be written: %s", error)
