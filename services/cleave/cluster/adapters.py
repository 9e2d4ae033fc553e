"""Which adapter each name stands for: the preprocessors' own, and the changes made while the cluster serves.

Every gateway has all the changes and so has Redis, so whichever restarts gets them back from the others.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from redis import RedisError

from cleave.cluster.connection import TIMEOUT, connect
from cleave.cluster.store import StoreUnreachable, key_prefix
from cleave.settings import Settings
from cleave.v1.adapters_pb2 import AdapterChange
from cleave.v1.cluster_pb2 import Adapter, Member

Models = Mapping[str, Member]  # each served name with its preprocessor

_FORGET_AFTER = 86_400 * 10**9  # nanoseconds after an unloading, by when no gateway still has the loading
_SEEN_SECONDS = 60


class NamedAdapter(NamedTuple):
    name: str
    base: str
    adapter: Adapter
    created: int  # seconds since 1970


class AdapterNames:
    def __init__(self) -> None:
        self.changes: dict[str, AdapterChange] = {}

    def merge(self, changes: Iterable[AdapterChange]) -> None:
        """The order in which changes come makes no difference."""
        every = sorted([*self.changes.values(), *changes], key=lambda each: (each.time, each.SerializeToString()))
        recent = time.time_ns() - _FORGET_AFTER
        self.changes = {
            name: change
            for name, change in {change.name: change for change in every}.items()
            if change.HasField("adapter") or change.replaces or change.time > recent
        }

    def change(self, name: str, base: str, adapter: Adapter | None, models: Models) -> AdapterChange:
        """One that comes after all that are known, whatever the clocks say."""
        last, given = self.changes.get(name), _given(name, models)
        when = max(time.time_ns(), last.time + 1 if last else 0)
        replaces = given.adapter.digest if given else last.replaces if last else b""  # its base may be away
        return AdapterChange(name=name, time=when, base=base, adapter=adapter, replaces=replaces)

    def find(self, name: str, models: Models) -> NamedAdapter | None:
        if name in models:
            return None
        change, given = self.changes.get(name), _given(name, models)
        if change is None or (given and given.adapter.digest != change.replaces):
            return given
        if change.HasField("adapter") and change.base in models:
            return NamedAdapter(name, change.base, change.adapter, change.time // 10**9)
        return None

    def all(self, models: Models) -> list[NamedAdapter]:
        names = dict.fromkeys(
            [*(name for member in models.values() for name in sorted(member.adapters)), *self.changes]
        )
        return [found for name in names if (found := self.find(name, models))]


def _given(name: str, models: Models) -> NamedAdapter | None:
    for base, member in models.items():
        if name in member.adapters:
            return NamedAdapter(name, base, member.adapters[name], member.started)
    return None


class AdapterStore:
    """The changes as a set in Redis, beside a version that is drawn anew whenever the set grows."""

    def __init__(self, settings: Settings, names: AdapterNames, gateway_id: str) -> None:
        self._redis: Any = connect(settings.redis_url, settings.redis_password)
        self._prefix = key_prefix(settings)
        self._changes_key, self._version_key = f"{self._prefix}adapters:changes", f"{self._prefix}adapters:version"
        self._names, self._id = names, gateway_id
        self._version: bytes | None = None

    async def close(self) -> None:
        await self._redis.aclose()

    async def synchronize(self) -> None:
        """Takes what is new, and gives back what Redis has lost."""
        async with _reaching():
            version = await self._redis.get(self._version_key)
            if version == self._version and (version or not self._names.changes):
                return
            version, stored = await self._redis.pipeline().get(self._version_key).smembers(self._changes_key).execute()
            self._names.merge(map(AdapterChange.FromString, stored))
            own = {change.SerializeToString() for change in self._names.changes.values()}
            if own and (own - set(stored) or not version):
                await self._add(own)
            if outdated := set(stored) - own:
                await self._redis.srem(self._changes_key, *outdated)
            seen = self._seen_key(version)
            await self._redis.pipeline().sadd(seen, self._id).expire(seen, _SEEN_SECONDS).execute()
            self._version = version

    async def record(self, change: AdapterChange) -> None:
        async with _reaching():
            await self._add([change.SerializeToString()])
        self._names.merge([change])

    async def spread(self, gateways: Collection[str]) -> None:
        """Waits until these have every change. One that is frozen or cut off is not waited for long."""
        with suppress(StoreUnreachable):
            async with _reaching():
                while True:
                    seen = await self._redis.smembers(self._seen_key(await self._redis.get(self._version_key)))
                    if all(gateway.encode() in seen for gateway in gateways):
                        return
                    await asyncio.sleep(0.01)

    async def _add(self, records: Iterable[bytes]) -> None:
        adding = self._redis.pipeline().sadd(self._changes_key, *records).set(self._version_key, secrets.token_hex(8))
        await adding.publish(f"{self._prefix}news", "").execute()  # every gateway then beats, and looks here

    def _seen_key(self, version: bytes | None) -> str:
        return f"{self._prefix}adapters:seen:{(version or b'').decode()}"


@asynccontextmanager
async def _reaching() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(TIMEOUT):
            yield
    except (RedisError, OSError) as error:
        raise StoreUnreachable(str(error) or "no answer") from error
