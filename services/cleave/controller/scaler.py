"""One round of the controller: lead, look, decide, act, and say why."""

import logging
import time
from collections.abc import Sequence

from cleave.controller.api import ApiFailed, Kubernetes
from cleave.controller.election import Election
from cleave.controller.policy import Decision, Policy
from cleave.controller.settings import ControllerSettings, FleetSpec
from cleave.controller.survey import Survey
from cleave.v1.cluster_pb2 import Member

log = logging.getLogger(__name__)

STALE, LIMITED = "LoadUnknown", "ScalingLimited"  # the reasons of warning Events
_REMINDER = 600  # seconds between Events about one lasting trouble


class Scaler:
    def __init__(self, settings: ControllerSettings, policy: Policy, api: Kubernetes, election: Election) -> None:
        self.troubles: dict[FleetSpec, str] = {}  # the reason of its warning Event, while it lasts
        self.replicas: dict[FleetSpec, int] = {}  # while leading
        self._specs = settings.fleets()
        self._policy = policy
        self._api = api
        self._election = election
        self._warned: dict[tuple[FleetSpec, str], float] = {}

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
        surveys = {spec: Survey(spec, self._api.workload(spec.deployment), members) for spec in self._specs}
        fleets = {spec.deployment: survey.fleet() for spec, survey in surveys.items()}
        decisions = self._policy.decide(time.monotonic(), fleets)
        troubles = {}
        for spec, survey in surveys.items():
            decision, present = decisions[spec.deployment], fleets[spec.deployment].replicas
            if decision.replicas != present:
                self._resize(spec, present, decision, survey)
            if staleness := decision.reason if decision.unsure else survey.staleness():
                troubles[spec] = self._warn(spec, STALE, f"Holding at {decision.replicas}: {staleness}.")
            elif decision.short:
                troubles[spec] = self._warn(spec, LIMITED, f"Held to {decision.replicas}: {decision.reason}.")
        self.troubles = troubles
        self.replicas = {spec: decisions[spec.deployment].replicas for spec in surveys}

    def _resize(self, spec: FleetSpec, present: int, decision: Decision, survey: Survey) -> None:
        if decision.replicas < present:
            for pod, cost in survey.costs(decision.replicas).items():
                self._renew()
                self._api.set_cost(pod, cost)
        self._renew()
        self._api.scale(spec.deployment, decision.replicas)
        message = f"Scaled {spec.role} from {present} to {decision.replicas}: {decision.reason}."
        log.info("%s: %s", spec.deployment, message)
        self._record(spec, "ScaledUp" if decision.replicas > present else "ScaledDown", message, warning=False)

    def _renew(self) -> None:
        """Marking hundreds of pods can outlast a term."""
        if not self._election.leading:
            self._election.campaign()
        if not self._election.leading:
            raise ApiFailed("another controller has taken the Lease")

    def _warn(self, spec: FleetSpec, reason: str, message: str) -> str:
        if time.monotonic() >= self._warned.get((spec, reason), -_REMINDER) + _REMINDER:
            self._warned[spec, reason] = time.monotonic()
            log.warning("%s: %s", spec.deployment, message)
            self._record(spec, reason, message, warning=True)
        return reason

    def _record(self, spec: FleetSpec, reason: str, message: str, *, warning: bool) -> None:
        try:
            self._api.record(spec.deployment, reason, message, warning=warning)
        except ApiFailed as error:
            log.warning("An Event could not be written: %s", error)
