"""Who may call, and how often."""

import functools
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
    admin: bool = False
    shares_cache: bool = False

    def salted(self, cache_salt: str) -> str:
        """The salt that the workers' caches see. No name holds a colon, so no salt leads into another's cache."""
        return f"{'' if self.shares_cache else self.name}:{cache_salt}"


class Access:
    """Without --api-key everyone is let in, and all but the admins are one caller."""

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        self._admins = _digests(settings.admin_api_key, "--admin-api-key")
        self._digests = _digests(settings.api_key, "--api-key") | self._admins
        self._open = not settings.api_key
        self._shares_cache = settings.share_prefix_cache
        self._per_minute = settings.rate_limit
        self._clock = clock
        # A token bucket per caller: the requests that it has left, and when that was so.
        self._allowances: dict[Caller, tuple[float, float]] = {}

    @property
    def callers(self) -> int:
        return len(self._digests) + self._open

    def identify(self, authorization: bytes, api_key: bytes = b"") -> Caller:
        """From the values of the Authorization and X-Api-Key headers. Anthropic's clients may send both."""
        scheme, _, key = authorization.strip().partition(b" ")
        keys = [key] * (scheme.lower() == b"bearer") + [api_key] * bool(api_key)
        for presented in (_digest(key.strip()) for key in keys):
            # Digests are of one length and all are compared, so the time taken says nothing about any key.
            if sum(hmac.compare_digest(presented, digest) for digest in self._digests):
                return Caller(_name(presented), presented in self._admins, self._shares_cache)
        if self._open:
            return Caller(shares_cache=self._shares_cache)
        if keys:
            raise Unauthenticated("The API key is not valid.")
        raise Unauthenticated("This server needs an API key. Send it as `Authorization: Bearer KEY`.")

    def charge(self, caller: Caller) -> None:
        """Counts one request. A whole minute's requests may come at once."""
        if self._per_minute is None:
            return
        now, per_second = self._clock(), self._per_minute / 60
        left, then = self._allowances.get(caller, (self._per_minute, now))
        left = min(left + (now - then) * per_second, self._per_minute)
        if left < 1:
            wait = math.ceil((1 - left) / per_second)
            error = RateLimited(f"The limit is {self._per_minute} requests a minute. Try again in {wait} s.")
            error.retry_after = wait
            raise error
        self._allowances[caller] = left - 1, now


def _digests(keys: tuple[str, ...], flag: str) -> set[bytes]:
    if not all(key.strip() for key in keys):
        raise StartupError(f"{flag} is empty.")
    return {_digest(key.strip().encode(errors="surrogateescape")) for key in keys}


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


@functools.cache
def _name(digest: bytes) -> str:
    # Whoever reads the log or Redis can test guesses of a key against its name, so each guess is made costly.
    return "key-" + hashlib.scrypt(digest, salt=b"cleave caller", n=1 << 14, r=8, p=1, dklen=8).hex()
