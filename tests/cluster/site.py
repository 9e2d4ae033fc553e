"""Members that only beat, and gateways' real `Admission`s, on a real Redis."""

import asyncio
import contextlib
from dataclasses import replace

from cleave.cluster.admission import Admission
from cleave.cluster.service import new_member
from cleave.cluster.store import Store, StoreUnreachable
from cleave.cluster.ticket import Need
from cleave.settings import Settings

TEXT = Need("decode", "m", tokens=10, length=100)


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def member(role, slots=0, fingerprint="", model="m", **fields):
    made = new_member(role)
    made.model_key, made.slots, made.max_model_len = model, slots, 1000
    made.fingerprint = fingerprint or ("f" if slots else "")
    made.MergeFrom(type(made)(**fields))
    return made


class Site:
    def __init__(self, url, stack):
        self.settings = Settings(redis_url=url, max_queued_requests=3)
        self.store = Store(self.settings)
        self.members = []
        self._stack = stack
        stack.push_async_callback(self.store.close)
        stack.callback(asyncio.create_task(self._beat()).cancel)

    async def _beat(self):
        while True:
            await asyncio.sleep(0.3)
            for each in list(self.members):
                with contextlib.suppress(StoreUnreachable):
                    await self.store.beat(each)

    async def join(self, *facts, **more):
        self.members.append(joined := member(*facts, **more))
        await self.store.beat(joined)
        return joined

    async def whole(self, slots):
        return [await self.join("postprocessor"), await self.join("decode", slots), await self.join("prefill", 8)]

    async def gateway(self, **changes):
        admission = Admission(self.settings.model_copy(update=changes), new_member("gateway"))
        return await self._stack.enter_async_context(admission)

    def request(self, gateway, need=TEXT, *, choices=1, each=None, caller="a", priority=0):
        request = Request(gateway.account, need, choices, each or choices, caller, priority)
        self._stack.callback(request.end)
        return request


class Request:
    """Wants `choices` slots, `each` to a prompt, and keeps them until told otherwise."""

    def __init__(self, account, need, choices, each, caller, priority):
        self.claim = account.claim(caller, priority)
        self.choices, self.error, self.preemptions = choices, None, 0
        self._account, self._need, self._each = account, need, each
        self._pursuit = contextlib.ExitStack()
        self._pursuit.enter_context(account.pursuing(self.claim, self))

    @property
    def slots(self):
        return sum(ticket.slots for ticket in self.claim.held.values())

    @property
    def placements(self):
        return [ticket.placement for ticket in self.claim.held.values()]

    async def placed(self):
        await eventually(lambda: self.slots or self.error)
        if self.error:
            raise self.error
        return self.placements[0]

    async def queued(self):
        await eventually(lambda: self.claim.queued_since or self.slots or self.error)
        assert not self.slots and not self.error
        return self

    def renew(self):
        """Its oldest choice ends, and it has another to run."""
        oldest = next(iter(self.claim.held.values()))
        self._account.keep(oldest, oldest.slots - 1)
        self._account.ask(self.claim)

    def end(self):
        self._pursuit.close()

    def wanted(self):
        left = self.choices - self.slots
        return replace(self._need, slots=min(left, self._each), more=left > self._each) if left else None

    def granted(self, ticket):
        pass

    def preempted(self, ticket):
        self.preemptions += 1

    def fail(self, error):
        self.error = error
