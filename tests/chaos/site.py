"""A cluster on its own Redis, to which things can be done."""

import asyncio
import contextlib
import os
import signal
from collections import Counter
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import openai
import psutil

from tests.chaos import traffic
from tests.cluster.launch import Cluster, Redis, until

SECRET = {"CLEAVE_CLUSTER_SECRET": "a secret for tests only"}


class Site:
    def __init__(self, *flags, **options):
        self._shared_before = set(Path("/dev/shm").glob("*"))
        self.redis = Redis()
        options["env"] = SECRET | options.get("env", {})
        self._launch = partial(Cluster, "--redis-url", self.redis.url, *traffic.FLAGS, *flags, **options)
        self.cluster = self._launch()

    def __enter__(self):
        self.cluster.__enter__()
        self.counts = Counter(member["role"] for member in self.cluster.members())
        return self

    def __exit__(self, *failure):
        self.cluster.__exit__(*failure)
        self.redis.__exit__(None)

    def client(self, key="none"):
        return openai.AsyncOpenAI(base_url=f"{self.cluster.url}/v1", api_key=key, max_retries=0, timeout=600)

    async def replies(self, calls, on_chunk=lambda: None):
        async with self.client() as client:
            sent = await asyncio.gather(*(traffic.send(client, self.cluster.model, call, on_chunk) for call in calls))
        return [reply for reply, _ in sent]

    def processes(self, role=None):
        """The launcher's live children. Only these are ever signalled."""
        found = []
        for child in psutil.Process(self.cluster.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE and (role is None or role in child.cmdline()):
                    found.append(child)
        return found

    def signal(self, role, number=signal.SIGKILL):
        for process in self.processes(role):
            process.send_signal(number)

    def restart_redis(self):
        self.redis.process.kill()
        self.redis.__exit__(None)
        self.redis = Redis(port=self.redis.port)

    def relaunch(self):
        """Ends `cleave serve` by SIGTERM, and starts another on its port."""
        old, children = self.cluster, self.processes()
        old.stop()
        assert old.process.returncode == 0 and not any(child.is_running() for child in children), old.log[-4000:]
        self.cluster = self._launch("--port", urlsplit(old.url).port).__enter__()
        old.__exit__(None)

    def missing(self):
        """How many members are not up and ready."""
        try:
            members = self.cluster.http.get("/v1/cluster", timeout=2).json()["members"]
        except httpx.TransportError:
            return self.counts.total()
        live = {process.pid for process in self.processes()}
        up = Counter(member["role"] for member in members if member["state"] == "ready" and member["pid"] in live)
        return (self.counts - up).total()

    def wait_whole(self):
        until(lambda: not self.missing() and self.cluster.healthy(), 300, lambda: self.cluster.log[-4000:])

    def assert_nothing_held(self):
        self.wait_whole()
        self.cluster.wait_idle()
        until(lambda: not self.redis.claims(), 30, lambda: str(self.redis.claims()))
        until(lambda: self.redis.client.hlen(self.redis.key("members")) == self.counts.total(), 30)
        created = set(Path("/dev/shm").glob("*cleave*")) - self._shared_before
        assert not [path for path in created if path.stat().st_uid == os.getuid()]
