"""Random faults under mixed traffic, with each reply compared to its undisturbed run."""

import asyncio
import contextlib
import random
import signal
import statistics
import time
from collections import Counter

import httpx2
import openai
import psutil

from cleave.settings import MODEL_SERVICES
from tests.chaos import traffic

FAULTS = [
    *((role, number) for role in MODEL_SERVICES for number in ("SIGKILL", "SIGSTOP", "SIGTERM")),
    ("gateway", "SIGKILL"),
    ("gateway", "SIGSTOP"),
    ("launcher", "SIGTERM"),
    ("redis", "flush"),
    ("redis", "restart"),
    ("redis", "SIGSTOP"),
]
_NOTICED = 0.5  # seconds: a longer gap in a stream counts as a pause


class Storm:
    def __init__(self, site, seed, variants, *, heavy=False, keys=("none",), kinds=FAULTS, kv=None):
        """With `kv`, a `KVFaults`, some requests are chats whose turns pass from worker to worker."""
        self.site = site
        self.calls = [call for variant in range(variants) for call in traffic.calls(variant).values()]
        self.calls += traffic.heavy_calls() if heavy else []
        self.calls += [traffic.two_turns(variant) for variant in range(3 * variants)] if kv else []
        self.faults = Counter()
        self.answered = self.cut_with_gateway = self.drained = 0
        self.pauses = []
        self._seed = seed
        self._keys = keys
        self._kinds = kinds
        self._kv = kv
        self._gateway_kills = self._relaunches = 0  # each is odd while the gateway is down
        self._thaws = []

    async def run(self, faults, requests, clients):
        expected = []
        for first in range(0, len(self.calls), clients):
            expected += await self.site.replies(self.calls[first : first + clients])

        def over():
            return self.faults.total() >= faults and self.answered >= requests

        async def ask(number):
            async with self.site.client(self._keys[number % len(self._keys)]) as client:
                await self._ask(client, random.Random(f"{self._seed}/{number}"), expected, over)

        async with asyncio.TaskGroup() as tasks:
            for number in range(clients):
                tasks.create_task(ask(number))
            await self._disturb(random.Random(self._seed), faults, requests)
        await asyncio.gather(*self._thaws)
        self.site.assert_nothing_held()

    def report(self):
        pauses = sorted(pause for pause in self.pauses if pause > _NOTICED) or [0]
        return (
            f"{self.faults.total()} faults {dict(self.faults)}\n{self.answered} replies equal to their undisturbed "
            f"runs, {self.cut_with_gateway} connections lost with a killed gateway, {self.drained} requests "
            f"ended with an error by a drain\n{len(pauses)} streams paused: "
            f"median {statistics.median(pauses):.1f} s, longest {pauses[-1]:.1f} s"
        )

    async def _ask(self, client, chance, expected, over):
        while not over():
            while self._gateway_kills % 2 or self._relaunches % 2:
                await asyncio.sleep(0.1)
            index, kills, relaunches = chance.randrange(len(self.calls)), self._gateway_kills, self._relaunches
            try:
                reply, pause = await traffic.send(client, self.site.cluster.model, self.calls[index])
            except (openai.APIConnectionError, httpx2.TransportError):
                if kills == self._gateway_kills:  # a drain cuts no connection
                    raise
                self.cut_with_gateway += 1
                continue
            except openai.APIError as error:
                if relaunches == self._relaunches or error.code != "unavailable":
                    raise
                self.drained += 1
                continue
            assert reply == expected[index], self.calls[index]
            self.answered += 1
            self.pauses.append(pause)

    async def _disturb(self, chance, faults, requests):
        kinds = []
        for number in range(faults):
            while self.answered < number * requests / faults:  # spreads the faults over the traffic
                await asyncio.sleep(0.1)
            await asyncio.sleep(chance.uniform(0.1, 1.5))
            role, fault = (kinds := kinds or chance.sample(self._kinds, len(self._kinds))).pop()  # each in its turn
            await self._inflict(role, fault, chance)
            self.faults[f"{role} {fault}"] += 1
            print(f"{time.strftime('%X')} {role} {fault}; {self.answered} answered", flush=True)
            # Faults overlap, but are not let pile up faster than processes can restart.
            deadline = time.monotonic() + 300
            while await asyncio.to_thread(self.site.missing) > 1:
                assert time.monotonic() < deadline, self.site.cluster.log[-4000:]
                await asyncio.sleep(0.2)

    async def _inflict(self, role, fault, chance):
        if fault == "flush":
            await asyncio.to_thread(self.site.redis.client.flushall)
            return
        if fault == "restart":
            self.site.restart_redis()
            return
        if fault == "damage":
            self._kv.damage(chance)
            return
        if fault == "fill":
            self._thaws.append(asyncio.create_task(self._kv.fill(seconds=10)))
            return
        if role == "holder":
            if (victim := await self._kv.trip(fault, random.Random(chance.random()))) and fault == "SIGSTOP":
                self._thaws.append(asyncio.create_task(_thaw(victim, chance.choice([1, 5, 7]))))
            return
        if role == "launcher":
            self._relaunches += 1
            await asyncio.sleep(0.2)  # for the requests that are on their way
            await asyncio.to_thread(self.site.relaunch)
            self._relaunches += 1
            return
        while not (victims := [self.site.redis.process] if role == "redis" else self.site.processes(role)):
            await asyncio.sleep(0.1)
        victim = victims[int(chance.random() * len(victims))]
        if (role, fault) == ("gateway", "SIGKILL"):
            self._gateway_kills += 1
            victim.kill()
            await asyncio.to_thread(self.site.wait_whole)
            self._gateway_kills += 1
            return
        _send(victim, signal.Signals[fault])
        if fault == "SIGSTOP":
            # Some wake before anyone notices, and some after their work has moved on.
            thaw = asyncio.create_task(_thaw(victim, chance.choice([1, 5, 7])))
            self._thaws.append(thaw)
            if role in ("gateway", "redis"):
                await thaw


async def _thaw(victim, seconds):
    await asyncio.sleep(seconds)
    _send(victim, signal.SIGCONT)


def _send(victim, number):
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.send_signal(number)
