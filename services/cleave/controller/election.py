"""Leader election by a Lease."""

import logging
import math
import time
from datetime import UTC, datetime

from cleave.controller.api import ApiFailed, Kubernetes, Object

log = logging.getLogger(__name__)


class Election:
    """Clocks differ between nodes, so a Lease has run out when this process has seen it unchanged for its duration."""

    def __init__(self, api: Kubernetes, lease: str, identity: str, seconds: float) -> None:
        self._api = api
        self._lease = lease
        self._identity = identity
        self._seconds = seconds
        self._seen: Object | None = None
        self._seen_at = 0.0
        self._leads_until = 0.0

    @property
    def leading(self) -> bool:
        return time.monotonic() < self._leads_until

    @property
    def informed(self) -> bool:
        """Whether the Lease has ever been read, which takes the right address, account and name."""
        return self._seen is not None

    def campaign(self) -> None:
        """Takes or renews the Lease, unless another holds it."""
        began = time.monotonic()
        lease = self._api.read_lease(self._lease)
        spec = lease.get("spec", {})
        if spec != self._seen:
            self._seen, self._seen_at = spec, time.monotonic()
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        claim = {"holderIdentity": self._identity, "leaseDurationSeconds": math.ceil(self._seconds), "renewTime": now}
        if (holder := spec.get("holderIdentity")) != self._identity:
            self._leads_until = 0
            if holder and began - self._seen_at < spec.get("leaseDurationSeconds", self._seconds):
                return
            claim |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        try:
            self._api.write_lease(lease | {"spec": spec | claim})
        except ApiFailed as error:
            if error.status != 409:
                raise
        else:
            # Half the Lease is left for a write that is under way, so that it ends before another can lead.
            self._leads_until = began + self._seconds / 2
            if holder != self._identity:
                log.info("Leading")

    def resign(self) -> None:
        """Lets another lead at once."""
        self._leads_until = 0
        lease = self._api.read_lease(self._lease)
        if lease.get("spec", {}).get("holderIdentity") == self._identity:
            self._api.write_lease(lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
