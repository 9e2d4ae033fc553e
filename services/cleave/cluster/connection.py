"""A Redis client from a URL."""

from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio import Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff

from cleave.errors import StartupError

TIMEOUT = 1.5  # seconds for any one call
# Those of redis-py's options that text can give, and that leave the replies as they are.
_OPTIONS = {"db", "username", "password", "client_name", "lib_name", "lib_version", "protocol", "max_connections"}
_OPTIONS |= {
    "socket_timeout",
    "socket_connect_timeout",
    "socket_read_size",
    "health_check_interval",
    "retry_on_timeout",
}
_TCP_OPTIONS = {"socket_keepalive"}
_TLS_OPTIONS = {"ssl_ca_certs", "ssl_ca_data", "ssl_ca_path", "ssl_cert_reqs", "ssl_certfile", "ssl_keyfile"}
_TLS_OPTIONS |= {"ssl_check_hostname", "ssl_ciphers", "ssl_min_version", "ssl_password"}
_TLS_OPTIONS |= {"ssl_include_verify_flags", "ssl_exclude_verify_flags"}
_SCHEMES = {
    "unix": _OPTIONS,
    "redis": _OPTIONS | _TCP_OPTIONS,
    "rediss": _OPTIONS | _TCP_OPTIONS | _TLS_OPTIONS,
    "redis+sentinel": _OPTIONS | _TCP_OPTIONS | {"sentinel_password"},
    "rediss+sentinel": _OPTIONS | _TCP_OPTIONS | _TLS_OPTIONS | {"sentinel_password"},
}


def connect(url: str | None, password: str | None = None) -> Redis:
    """Takes redis-py's URLs, and redis[s]+sentinel://[user:password@]host:port[,host:port]/master[/db]."""
    if url is None:
        raise StartupError("--redis-url is needed: services find one another in Redis.")
    # Callers set the deadlines: on Python 3.11, redis-py's own timeout can swallow a task's cancellation.
    # The one retry is for a connection that Redis closed while it was idle.
    options: dict[str, Any] = {
        "password": password,
        "socket_timeout": None,
        "socket_connect_timeout": TIMEOUT,
        "retry": Retry(NoBackoff(), 1),
    }
    try:
        parts = urlsplit(url.strip())
        _check(parts)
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


def _check(parts: SplitResult) -> None:
    """redis-py passes over some mistakes, and meets others only when it connects."""
    if parts.scheme not in _SCHEMES:
        raise ValueError("an unknown scheme")
    options = parse_qsl(parts.query, keep_blank_values=True)
    unknown = [name for name, _ in options if name not in _SCHEMES[parts.scheme]]
    if parts.scheme != "unix" and "@" in parts.path + parts.fragment + (parts.query if unknown else ""):
        raise StartupError("--redis-url has a stray @. In a password, write / ? # and @ as %2F %3F %23 and %40.")
    if unknown:
        # What follows a password's unescaped & reads as an option.
        name = "" if "password=" in parts.query.partition(unknown[0])[0] else f" {unknown[0]!r}"
        raise StartupError(f"--redis-url has an option{name} that {parts.scheme}:// does not take.")
    for name, value in options:
        try:
            parse_url(f"redis://?{urlencode({name: value})}")
        except ValueError:
            raise StartupError(f"--redis-url: the option {name!r} cannot be {value!r}.") from None
    database = parts.path.strip("/").partition("/")[2] if "+" in parts.scheme else parts.path.strip("/")
    if parts.scheme != "unix" and database and not database.isdecimal():
        raise StartupError(f"--redis-url: the database must be a number, and is {database!r}.")


def without_passwords(text: str, url: str, *others: str | None) -> str:
    parts = urlsplit(url.strip())
    in_query = [value for name, value in parse_qsl(parts.query) if name.endswith("password")]
    for password in filter(None, [unquote(parts.password or ""), *in_query, *others]):
        text = text.replace(password, "***")
    return text
