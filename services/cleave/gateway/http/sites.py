"""Keeps other sites' web pages out: a browser lets any page send a request to a server on its user's machine."""

import ipaddress
from fnmatch import fnmatchcase

from starlette.datastructures import Headers

from cleave.errors import Forbidden
from cleave.settings import Settings


class Sites:
    """A page has no API key. So a server with keys needs neither check, and makes those that its operator asks for."""

    def __init__(self, settings: Settings, *, loopback: bool) -> None:
        keyless = not settings.api_key
        self._origins = settings.allowed_origins or (() if keyless else ("*",))
        hosts = settings.allowed_hosts or (() if keyless and loopback else ("*",))
        self._hosts = (*hosts, "localhost", "*.localhost", settings.host.lower())

    def check(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if host and not self._serves(host):
            raise Forbidden(f"This server does not answer to the name {host[:200]!r}. See --allowed-hosts.")
        if origin is not None and not self._admits(origin.lower(), host, headers):
            raise Forbidden(f"Pages from {origin[:200]!r} may not call this server. See --allowed-origins.")

    def _serves(self, host: str) -> bool:
        """DNS rebinding points the attacker's own name at us. It cannot be done with an address."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")
        return any(fnmatchcase(name, allowed) for allowed in self._hosts if "[" not in allowed) or _is_address(name)

    def _admits(self, origin: str, host: str, headers: Headers) -> bool:
        if "*" in self._origins or origin in self._origins:
            return True
        # Our own page, perhaps behind a proxy that changes Host. No other page can set these two headers.
        forwarded = headers.get("x-forwarded-host", host).lower()
        return headers.get("sec-fetch-site") == "same-origin" or origin.split("://")[1:] in ([host], [forwarded])


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
