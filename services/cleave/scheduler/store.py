"""The cluster's state in Redis: typed calls of cluster.lua."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from redis import RedisError
from redis.exceptions import AuthenticationError, NoPermissionError, NoScriptError

from cleave.errors import StartupError
from cleave.scheduler.connection import TIMEOUT, connect
from cleave.scheduler.ticket import IDLE_CAPACITY, Need, Placement, Ticket, Verdict
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Member

MEMBER_LIFETIME = 4.0  # seconds after its last heartbeat
_NOBODY = "-"
_TAIL_BLOCKS = 128


class StoreUnreachable(Exception):
    """Redis did not answer in time, or refused the call."""


class StoreDenied(StoreUnreachable):
    """Redis refused the credentials."""


@dataclass(frozen=True)
class Pulse:
    """Redis's answer to a heartbeat."""

    epoch: bytes
    version: bytes
    tickets: int


class Store:
    def __init__(self, settings: Settings) -> None:
        if settings.redis_url is None:
            raise StartupError("--redis-url is needed: services find one another in Redis.")
        self._redis = connect(settings.redis_url)
        self._prefix = f"{settings.cluster_name}:"
        self._script = (resources.files(__package__) / "cluster.lua").read_text("utf-8")
        self._digest = hashlib.sha1(self._script.encode(), usedforsecurity=False).hexdigest()

    async def close(self) -> None:
        await self._redis.aclose()

    async def beat(self, member: Member) -> Pulse:
        epoch, version, tickets = await self._run(
            "beat",
            member.peer.id,
            member.SerializeToString(),
            int(MEMBER_LIFETIME * 1000),
            member.role,
            _word(member.model_key),
            _word(member.fingerprint),
            member.slots,
            int(member.draining),
            member.load.queued_tokens,
        )
        return Pulse(epoch, version, tickets)

    async def leave(self, member_id: str) -> None:
        await self._run("leave", member_id)

    async def members(self) -> list[Member]:
        return [Member.FromString(record) for record in await self._run("members")]

    async def place(self, ticket: Ticket, need: Need, avoid: Iterable[str]) -> Placement | Verdict:
        verdict, *records = await self._run(
            "place",
            ticket.name,
            ticket.weight,
            ticket.priority,
            ticket.max_queued,
            need.workers,
            _word(need.model_key),
            _word(need.fingerprint),
            need.tokens,
            " ".join(avoid),
            *_probes(need.block_hashes),
        )
        if verdict == b"unknown":
            raise StoreUnreachable("Redis has lost this gateway's entry")
        if verdict == b"placed":
            return Placement(*(Member.FromString(record) if record else None for record in records))
        return Verdict(verdict.decode())

    async def release(self, ticket: Ticket) -> None:
        await self._run("release", ticket.name)

    async def restore(self, gateway_id: str, tickets: Iterable[Ticket]) -> None:
        await self._run("restore", gateway_id, "\n".join(map(_account, tickets)))

    async def news(self, gateway_id: str) -> AsyncIterator[str | None]:
        """None once subscribed; then "" when the members change, and the name of each ticket let out of the queue."""
        try:
            async with self._redis.pubsub() as subscription:
                async with asyncio.timeout(TIMEOUT):
                    await subscription.subscribe(f"{self._prefix}news", f"{self._prefix}news:{gateway_id}")
                while True:
                    message = await subscription.get_message(timeout=60)
                    if message is not None:
                        yield message["data"].decode() if message["type"] == "message" else None
        except (RedisError, OSError) as error:
            raise StoreUnreachable(str(error)) from error

    async def _run(self, operation: str, *arguments: str | bytes | int) -> Any:
        call = (self._prefix, operation, IDLE_CAPACITY, *arguments)
        try:
            async with asyncio.timeout(TIMEOUT):
                try:  # redis-py's own wrapper for scripts runs two imports at each call
                    return await self._redis.evalsha(self._digest, 1, *call)
                except NoScriptError:
                    return await self._redis.evalsha(await self._redis.script_load(self._script), 1, *call)
        except (AuthenticationError, NoPermissionError) as error:
            raise StoreDenied(str(error)) from error
        except (RedisError, OSError) as error:
            raise StoreUnreachable(str(error) or "no answer") from error


def _word(text: str) -> str:
    return "_".join(text.split()) or _NOBODY


def _probes(hashes: Sequence[bytes]) -> tuple[str, str]:
    """The blocks to seek in the prefix index, and those to note there.

    Noted are the prompt's end, where a chat's next turn carries on, and each depth that is a power of two. Sought are
    those and the prompt's tail, in which an earlier turn may have ended.
    """

    def spell(depths: Iterable[int]) -> str:
        return "".join([str(depth).zfill(6) + hashes[depth - 1].hex()[:12] for depth in depths])

    count = len(hashes)
    tail = range(count, max(count - _TAIL_BLOCKS - 1, 0), -1)
    powers = [1 << bit for bit in reversed(range(count.bit_length()))]
    return spell([*tail, *(depth for depth in powers if depth not in tail)]), spell({*tail[:1], *powers})


def _account(ticket: Ticket) -> str:
    words = [ticket.name, str(ticket.slots), str(ticket.priority)]
    if ticket.admitted:
        words += [member.peer.id if member else _NOBODY for member in ticket.placement.loaded]
    return " ".join(words)
