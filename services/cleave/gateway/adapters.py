"""Loads and unloads LoRA adapters for the whole cluster."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from itertools import chain
from typing import TYPE_CHECKING, Self, TypeVar

import grpc

from cleave.cluster.adapters import AdapterStore
from cleave.cluster.admission import Admission
from cleave.cluster.store import StoreUnreachable
from cleave.errors import InvalidRequest, ModelNotFound, PeerUnavailable, Unavailable
from cleave.rpc.channels import Channels
from cleave.rpc.status import from_rpc
from cleave.settings import NO_NAME, WORKERS, Settings
from cleave.v1.adapters_pb2_grpc import AdaptersStub
from cleave.v1.cluster_pb2 import Adapter, Member

if TYPE_CHECKING:
    from cleave.v1.adapters_pb2_grpc import AdaptersAsyncStub

log = logging.getLogger(__name__)

Result = TypeVar("Result")
_Question = Callable[["AdaptersAsyncStub"], Awaitable[Result]]

MAX_ADAPTERS = 10_000


class AdapterChanges:
    def __init__(self, settings: Settings, admission: Admission, channels: Channels, gateway_id: str) -> None:
        self._admission, self._roster, self._channels = admission, admission.roster, channels
        self._names = self._roster.adapters
        self._store = AdapterStore(settings, self._names, gateway_id)
        self._changing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        with suppress(StoreUnreachable):
            await self._store.synchronize()
        self._following = asyncio.create_task(self._follow())
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._following.cancel():  # on Python 3.11, a call to Redis can swallow a cancellation
            await asyncio.wait([self._following], timeout=0.1)
        await self._store.close()

    async def load(self, name: str, source: str, base: str, *, in_place: bool) -> None:
        """Every worker of the base model checks the files first."""
        self._check_free(name, in_place=in_place)
        if not (models := self._roster.names()):
            raise Unavailable("No preprocessor is up.")
        if base and base not in models:
            raise ModelNotFound(f"The base model {base[:200]!r} does not exist.", param="base_model_name")
        if known := self._names.find(name, models):
            base = base or known.base
        bases = [base] if base else list(dict.fromkeys(member.model_names[0] for member in models.values()))
        facts = await self._ask_one(bases, lambda stub: stub.Describe(Adapter(source=source)))
        base = await self._fitting(
            [facts.base_model] if not base and facts.base_model in models else bases, facts.adapter
        )
        async with self._change():
            self._check_free(name, in_place=in_place)
            await self._store.record(self._names.change(name, base, facts.adapter, self._roster.names()))
        log.info("Loaded the adapter %r of %s from %r", name, base, facts.adapter.source)

    async def unload(self, name: str) -> None:
        """Requests that have been taken keep it to their end."""
        async with self._change():
            models, last = self._roster.names(), self._names.changes.get(name)
            if not self._names.find(name, models) and not (last and last.HasField("adapter")):
                raise ModelNotFound(f"The adapter {name!r} does not exist.", param="lora_name")
            await self._store.record(self._names.change(name, "", None, models))
        log.info("Unloaded the adapter %r", name)

    async def _fitting(self, bases: list[str], adapter: Adapter) -> str:
        """The one of these models that takes the adapter. Where several would, none is guessed."""
        checks = [self._ask_all(base, lambda stub: stub.Check(adapter)) for base in bases]
        refusals = dict(zip(bases, await asyncio.gather(*checks, return_exceptions=True), strict=True))
        for refusal in refusals.values():
            if refusal is not None and (len(bases) == 1 or not isinstance(refusal, InvalidRequest)):
                raise refusal
        if not (fitting := [base for base in bases if refusals[base] is None]):
            reasons = " ".join(f"{base}: {refusal}" for base, refusal in refusals.items())
            raise InvalidRequest(f"The adapter fits no model here. {reasons}", param="lora_path")
        if fitting[1:]:
            advice = "Say in `base_model_name` which it was made for."
            raise InvalidRequest(f"The adapter fits {' and '.join(fitting)}. {advice}", param="base_model_name")
        return fitting[0]

    def _check_free(self, name: str, *, in_place: bool) -> None:
        if name in NO_NAME:
            raise InvalidRequest(f"{name!r} stands for the default model. Choose another name.", param="lora_name")
        if name in (models := self._roster.names()):
            raise InvalidRequest(f"{name!r} is the name of a model.", param="lora_name")
        if self._names.find(name, models):
            if not in_place:
                advice = "To replace it, set `load_inplace`."
                raise InvalidRequest(f"The adapter {name!r} has already been loaded. {advice}", param="lora_name")
        elif sum(change.HasField("adapter") for change in self._names.changes.values()) >= MAX_ADAPTERS:
            raise InvalidRequest(f"The limit is {MAX_ADAPTERS} adapters. Unload some.", param="lora_name")

    @asynccontextmanager
    async def _change(self) -> AsyncIterator[None]:
        try:
            async with self._changing:
                await self._store.synchronize()
                yield
        except StoreUnreachable as error:
            raise Unavailable(f"Adapters cannot be changed while Redis is unreachable: {error}") from None
        await self._store.spread([member.peer.id for member in self._roster.members if member.role == "gateway"])

    async def _follow(self) -> None:
        while True:
            changed = asyncio.create_task(self._admission.change())  # first, or one in the meantime would be missed
            try:
                with suppress(StoreUnreachable):
                    await self._store.synchronize()
                await changed
            finally:
                changed.cancel()

    def _workers(self, base: str) -> list[Member]:
        keys = {member.model_key for member in self._roster.usable("preprocessor") if base in member.model_names}
        return [worker for role in WORKERS for key in keys for worker in self._roster.usable(role, key)]

    async def _ask_one(self, bases: list[str], question: _Question[Result]) -> Result:
        for worker in chain.from_iterable(map(self._workers, bases)):
            with suppress(PeerUnavailable):
                return await self._ask(worker, question)
        raise _no_worker(" or ".join(bases))

    async def _ask_all(self, base: str, question: _Question[object]) -> None:
        """One that is lost meanwhile is passed over."""
        asking = [self._ask(worker, question) for worker in self._workers(base)]
        answers = await asyncio.gather(*asking, return_exceptions=True)
        if not (answers := [answer for answer in answers if not isinstance(answer, PeerUnavailable)]):
            raise _no_worker(base)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer

    async def _ask(self, worker: Member, question: _Question[Result]) -> Result:
        try:
            return await question(AdaptersStub(await self._channels.connected(worker.peer)))
        except grpc.aio.AioRpcError as error:
            raise from_rpc(error, worker.peer) from error


def _no_worker(base: str) -> Unavailable:
    return Unavailable(f"No worker of {base} is up to check the adapter.")
