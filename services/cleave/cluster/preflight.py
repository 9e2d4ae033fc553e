"""Tries, before a service starts, all that the cluster will ask of Redis."""

import asyncio
import re
import secrets
import ssl
import time
from importlib import resources
from pathlib import Path

from redis import exceptions
from redis.asyncio import Redis

from cleave.cluster.connection import TIMEOUT, connect, without_passwords
from cleave.errors import StartupError
from cleave.settings import Settings

_MOST_ARGUMENTS = 4
_WRITE = "redis.call('HSET', KEYS[1], 'a', 1) return redis.call('DEL', KEYS[1])"


class _Away(Exception):
    """Redis may yet come."""


async def check_redis(settings: Settings, *, wait: float | None = None) -> None:
    """Refuses a Redis that will not do. One that is away passes, unless it is to answer within `wait` seconds."""
    began, client = time.monotonic(), connect(settings.redis_url, settings.redis_password)
    try:
        while True:
            try:
                async with asyncio.timeout(2 * TIMEOUT):
                    await _rehearse(client, settings.cluster_name)
                return
            except StartupError:
                raise
            except Exception as error:  # redis-py raises whatever a bad option or a foreign reply leads to
                fault = _diagnose(error, settings)
            if not isinstance(fault, _Away):
                raise fault from None
            if wait is None:
                return
            if time.monotonic() > began + wait:
                raise StartupError(f"No Redis has answered at --redis-url for {wait:g} s: {fault}.")
            await asyncio.sleep(0.1)
    finally:
        await client.aclose()


async def _rehearse(client: Redis, cluster: str) -> None:
    name = f"{cluster}:probe:{secrets.token_hex(8)}"  # of a key and of a channel
    try:
        await client.delete(f"{name}{{a}}", f"{name}{{b}}")  # Redis Cluster refuses keys of two slots
        await client.evalsha(await client.script_load(_WRITE), 1, name)
        async with client.pubsub() as subscription:
            await subscription.subscribe(name)
            await subscription.get_message(timeout=None)
        # Redis looks at a user's rights only once the number of arguments is right. Other errors mean nothing here.
        async with client.pipeline(transaction=False) as calls:
            for command in _commands():
                for count in range(_MOST_ARGUMENTS + 1):
                    calls.execute_command(command, *[name] * count, NEVER_DECODE=True)
            calls.delete(name)
            for reply in await calls.execute(raise_on_error=False):
                if isinstance(reply, exceptions.NoPermissionError):
                    raise reply
    except exceptions.NoPermissionError as error:
        raise StartupError(
            f"The Redis user in --redis-url lacks a right: {str(error).replace(name, f'{cluster}:*').rstrip('.')}. "
            f"Grant it with: ACL SETUSER NAME ~{cluster}:* &{cluster}:* +@all -@dangerous"
        ) from None


def _commands() -> list[str]:
    """Those that the cluster's scripts call."""
    scripts = [path.read_text("utf-8") for path in Path(str(resources.files(__package__))).rglob("*.lua")]
    return sorted(set(re.findall(r"\('([A-Z]{3,})'", "".join(scripts))))


def _diagnose(error: Exception, settings: Settings) -> StartupError | _Away:
    # Redis quotes the arguments of a command that it does not know.
    said = without_passwords(str(error).partition(", with args")[0], settings.redis_url or "", settings.redis_password)
    said = said.partition("\n")[0].rstrip(". ")
    match error:
        case exceptions.AuthenticationError():
            return StartupError(f"Redis refused the credentials in --redis-url or --redis-password: {said}.")
        case exceptions.InvalidResponse():
            return StartupError("What answers at --redis-url is not Redis. Check the host and the port.")
        case exceptions.ClusterError() | exceptions.ClusterCrossSlotError() | exceptions.AskError():
            return StartupError("--redis-url names a Redis Cluster, which is not supported. Use one Redis or Sentinel.")
        case exceptions.ReadOnlyError() | exceptions.MasterDownError():
            return StartupError("--redis-url names a read-only replica. Give the address of its master.")
        case exceptions.ConnectionError() if isinstance(error.__context__, ssl.SSLCertVerificationError):
            return StartupError(f"The certificate at --redis-url is not trusted; ?ssl_ca_certs= names its CA: {said}.")
        case exceptions.ConnectionError() | exceptions.TimeoutError() | OSError():
            return _Away(said or "it is silent")
        case exceptions.ResponseError():
            return StartupError(f"The Redis at --redis-url cannot be used. It says: {said}.")
    return StartupError(f"--redis-url cannot be used: {said or type(error).__name__}.")
