"""A Redis client from a URL."""

from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff

from cleave.errors import StartupError

TIMEOUT = 1.5  # seconds for any one call


def connect(url: str) -> Redis:
    """Takes redis-py's URLs, and redis[s]+sentinel://[user:password@]host:port[,host:port]/master[/db]."""
    # Callers set the deadlines: on Python 3.11, redis-py's own timeout can swallow a task's cancellation.
    # The one retry is for a connection that Redis closed while it was idle.
    options: dict[str, Any] = {
        "socket_timeout": None,
        "socket_connect_timeout": TIMEOUT,
        "retry": Retry(NoBackoff(), 1),
    }
    try:
        parts = urlsplit(url.strip())
        if not parts.scheme.endswith("+sentinel"):
            return Redis.from_url(url.strip(), **options)
        credentials, _, hosts = parts.netloc.rpartition("@")
        master, _, db = parts.path.strip("/").partition("/")
        if not master:
            raise ValueError("a Sentinel URL ends in the master's name")
        secure = parts.scheme.startswith("rediss")
        given: dict[str, Any] = dict(parse_url(f"redis://{credentials}@/{db}?{parts.query}"))
        tls: dict[str, Any] = {name: value for name, value in given.items() if name.startswith("ssl_")} | {
            "ssl": secure
        }
        sentinel_options = options | tls | {"password": given.pop("sentinel_password", None), "socket_timeout": 0.5}
        places = [urlsplit(f"//{host}") for host in hosts.split(",")]
        addresses = [(place.hostname or "localhost", place.port or 26379) for place in places]
        sentinel = Sentinel(addresses, sentinel_kwargs=sentinel_options)
        client: Redis = sentinel.master_for(unquote(master), **(options | given | tls))
        return client
    except ValueError as error:
        # The error may quote a part of the URL, and so of its password.
        raise StartupError(
            "--redis-url is not a redis://, rediss://, unix:// or redis+sentinel://HOST:PORT/MASTER URL."
        ) from error
