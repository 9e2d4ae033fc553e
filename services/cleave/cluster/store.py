"""The cluster's state in Redis: typed calls of the script in lua/."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

from redis import RedisError
from redis.asyncio import Redis
from redis.exceptions import NoScriptError

from cleave.cluster.changes import fleet_name, word
from cleave.cluster.connection import TIMEOUT, connect
from cleave.cluster.problems import kv_fingerprint
from cleave.cluster.ticket import Placement
from cleave.kv.index import IndexUpdate
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Member, Peer

MEMBER_LIFETIME = 4.0  # seconds after its last heartbeat
# Part of every key. Raise it when members of the last release could not work with these: then the two never meet.
PROTOCOL = 2
_SCRIPT = ("ledger", "index", "placement", "sharing", "operations")
_EVENT_FIELDS = 6


class StoreUnreachable(Exception):
    """Redis did not answer in time, or refused the call."""


@dataclass(frozen=True)
class Pulse:
    """Redis's answer to a heartbeat."""

    epoch: bytes
    version: bytes


@dataclass(frozen=True)
class TicketEvent:
    kind: Literal["granted", "preempted", "refused"]
    ticket: str
    slots: int  # that it has now
    placement: Placement


def key_prefix(settings: Settings) -> str:
    return f"{settings.cluster_name}:{PROTOCOL}:"


def _earlier_prefixes(settings: Settings) -> list[str]:
    """The first protocol's keys have no number."""
    return [f"{settings.cluster_name}:", *(f"{settings.cluster_name}:{number}:" for number in range(2, PROTOCOL))]


class Store:
    def __init__(self, settings: Settings, redis: Redis | None = None) -> None:
        self._redis = redis or connect(settings.redis_url, settings.redis_password)
        self._max_queued = settings.max_queued_requests
        self._prefix, self._earlier = key_prefix(settings), _earlier_prefixes(settings)
        folder = resources.files(__package__) / "lua"
        self._script = "\n".join((folder / f"{part}.lua").read_text("utf-8") for part in _SCRIPT)
        self._digest = hashlib.sha1(self._script.encode(), usedforsecurity=False).hexdigest()

    async def close(self) -> None:
        await self._redis.aclose()

    async def beat(self, member: Member, lifetime: float = MEMBER_LIFETIME) -> Pulse:
        epoch, version = await self._run(
            "beat",
            member.peer.id,
            member.SerializeToString(),
            int(lifetime * 1000),
            fleet_name(member.role, member.model_key, member.secret_tag),
            word(member.fingerprint),
            member.slots,
            member.max_model_len,
            int(member.draining),
            member.load.queued_tokens,
        )
        return Pulse(epoch, version)

    async def leave(self, member_id: str) -> None:
        await self._run("leave", member_id)

    async def lose(self, member_id: str) -> None:
        """Tells of a member's death before its silence does."""
        await self._run("lose", member_id)

    async def members(self) -> list[Member]:
        return [Member.FromString(record) for record in await self._run("members")]

    async def lost(self) -> set[str]:
        """The members that have lately died or fallen silent, unlike those that left."""
        return {member_id.decode() for member_id in await self._run("lost")}

    async def earlier_roles(self) -> set[str]:
        """Those that releases of an earlier protocol still have members of."""
        return {member.decode().partition("-")[0] for member in await self._run("alive_under", *self._earlier)}

    async def exchange(
        self, gateway_id: str, turn: int, changes: str, avoid: Iterable[str] = (), *, whole: bool = False
    ) -> list[TicketEvent] | None:
        """Gives a gateway's changes and takes its events. None: a turn was missed, so send the `whole` account."""
        verdict, *rest = await self._run(
            "exchange", gateway_id, turn, int(whole), self._max_queued, " ".join(avoid), changes
        )
        if verdict == b"unknown":
            raise StoreUnreachable("Redis has lost this gateway's entry")
        if verdict == b"lost":
            return None
        return [_event(*rest[0][at : at + _EVENT_FIELDS]) for at in range(0, len(rest[0]), _EVENT_FIELDS)]

    async def update_index(self, worker: Member, update: IndexUpdate) -> bool:
        """False: a turn was missed, so list everything again."""
        turn, *keys = update
        return bool(
            await self._run("update_index", worker.peer.id, turn, *_kin(worker), word(worker.peer.address), *keys)
        )

    async def find_holders(self, worker: Member, probes: str) -> list[tuple[Peer, int]]:
        """Other workers that could give it some of these blocks, each with its depth, the deepest first."""
        found = await self._run("find_holders", worker.peer.id, *_kin(worker), probes)
        return [(Peer(id=name.decode(), address=address.decode()), int(depth)) for name, address, depth in found]

    async def news(self, gateway_id: str) -> AsyncIterator[bool]:
        """Yields once subscribed, and then at each change: True if of the members, False if of the gateway's inbox."""
        try:
            async with self._redis.pubsub() as subscription:
                async with asyncio.timeout(TIMEOUT):
                    await subscription.subscribe(f"{self._prefix}news", f"{self._prefix}news:{gateway_id}")
                while True:
                    if (message := await subscription.get_message(timeout=60)) is not None:
                        yield message["data"] == b""
        except (RedisError, OSError) as error:
            raise StoreUnreachable(str(error)) from error

    async def _run(self, operation: str, *arguments: str | bytes | int) -> Any:
        call = (self._prefix, operation, *arguments)
        try:
            async with asyncio.timeout(TIMEOUT):
                try:  # redis-py's own wrapper for scripts runs two imports at each call
                    return await self._redis.evalsha(self._digest, 1, *call)
                except NoScriptError:
                    return await self._redis.evalsha(await self._redis.script_load(self._script), 1, *call)
        except (RedisError, OSError) as error:
            raise StoreUnreachable(str(error) or "no answer") from error


def _kin(worker: Member) -> tuple[str, str]:
    return fleet_name(worker.role, worker.model_key, worker.secret_tag), word(kv_fingerprint(worker))


def _event(kind: Any, ticket: bytes, slots: bytes, *records: bytes) -> TicketEvent:
    placement = Placement(*(Member.FromString(record) if record else None for record in records))
    return TicketEvent(kind.decode(), ticket.decode(), int(slots), placement)
