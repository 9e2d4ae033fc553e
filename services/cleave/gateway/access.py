"""Who may call, and how often."""

import hashlib
import hmac
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from cleave.errors import RateLimited, StartupError, Unauthenticated
from cleave.settings import Settings


@dataclass(frozen=True)
class Caller:
    """The holder of one API key."""

    name: str = "anonymous"  # one word, the same at every gateway, that does not give the key away

    def salted(self, cache_salt: str) -> str:
        """The salt that the workers' caches see."""
        return cache_salt


class Access:
    """Without API keys everyone is let in, and all callers share one allowance."""

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        keys = [key.strip() for key in settings.api_key]
        if not all(keys):
            raise StartupError("--api-key is empty.")
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]
        self._per_minute = settings.rate_limit
        self._clock = clock
        # A token bucket per caller: the requests that it has left, and when that was so.
        self._allowances = [(float(self._per_minute or 0), clock())] * max(len(keys), 1)

    def identify(self, authorization: bytes) -> int:
        """The caller's number, from the value of an Authorization header."""
        if not self._digests:
            return 0
        scheme, _, key = authorization.strip().partition(b" ")
        if scheme.lower() != b"bearer":
            raise Unauthenticated("This server needs an API key. Send it as `Authorization: Bearer KEY`.")
        # Digests are of one length and all are compared, so the time taken says nothing about any key.
        presented = _digest(key.strip())
        matches = [hmac.compare_digest(presented, digest) for digest in self._digests]
        if not any(matches):
            raise Unauthenticated("The API key is not valid.")
        return matches.index(True)

    def charge(self, caller: int) -> None:
        """Counts one request. A whole minute's requests may come at once."""
        if self._per_minute is None:
            return
        now, per_second = self._clock(), self._per_minute / 60
        left, then = self._allowances[caller]
        left = min(left + (now - then) * per_second, self._per_minute)
        if left < 1:
            wait = math.ceil((1 - left) / per_second)
            error = RateLimited(f"The limit is {self._per_minute} requests a minute. Try again in {wait} s.")
            error.retry_after = wait
            raise error
        self._allowances[caller] = left - 1, now


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
