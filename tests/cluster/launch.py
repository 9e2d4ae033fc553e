"""Real clusters and Redis servers for tests."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import redis

from cleave.cluster.store import PROTOCOL

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLEAVE = [sys.executable, "-m", "cleave"]
# So that a test run which is itself killed leaves nothing running.
_WITH_PARENT = ["setpriv", "--pdeathsig", "TERM"] if shutil.which("setpriv") else []


def until(condition, timeout=120, what=None):
    """Waits for `condition` to give something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(what() if what else f"still false after {timeout} s")
        time.sleep(0.03)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Process:
    """A program whose output is kept, and that is ended on leaving."""

    def __init__(self, command, env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*_WITH_PARENT, *map(str, command)], stdout=log, stderr=log, env=os.environ | (env or {}), cwd=cwd
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.stop()
        if kind is not None:
            print(self.log[-8000:], file=sys.stderr)
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, pattern, timeout=900):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return until(found, timeout, lambda: self.log)

    def stop(self):
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.wait(40)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class ClusterApi:
    """What a client sees of a cluster."""

    def connect(self, url, api_key="none"):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, timeout=600)
        self.http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {api_key}"}, timeout=600)

    def members(self, role=None):
        return [member for member in self.http.get("/v1/cluster").json()["members"] if role in (None, member["role"])]

    def healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def wait_idle(self):
        """Waits until no member has a request or holds a block, in reports made after this call."""
        quiet_since = None

        def idle():
            nonlocal quiet_since
            busy = any(member["requests"] or member.get("blocks_held") for member in self.members())
            quiet_since = None if busy else quiet_since or time.monotonic()
            return not busy and time.monotonic() - quiet_since > 0.7  # more than a heartbeat

        until(idle, what=lambda: str(self.members()))


class Cluster(Process, ClusterApi):
    """`cleave serve` on free ports."""

    def __init__(self, *flags, model=SMOL, env=None, cwd=None, command=CLEAVE):
        self.model = str(model)
        self._flags = list(map(str, flags))
        super().__init__(self.command_line(command, model, ["--port", 0, "--grace-period", 2, *flags]), env, cwd)

    def command_line(self, command, model, flags):
        return [*command, "serve", "--model", model, *flags]

    def __enter__(self):
        try:
            url, self.grpc_address = self.wait_for(r"Cleave is ready.* at (\S+) \(gRPC (\S+)\)").groups()
            keyed = "--api-key" in self._flags
            self.connect(url, self._flags[self._flags.index("--api-key") + 1] if keyed else "none")
            if url.startswith("http:"):
                until(self.healthy, what=lambda: self.log)
        except BaseException:
            self.stop()
            raise
        return self


class Redis(Process):
    def __init__(self, *arguments, port=None, password=None, host="127.0.0.1", prefix=()):
        self.port = port or free_port()
        self.url = f"redis://{f':{password}@' if password else ''}{host}:{self.port}"
        guard = ["--requirepass", password] if password else []
        super().__init__(
            [*prefix, "redis-server", "--port", self.port, "--bind", host, "--save", "", *guard, *arguments]
        )
        self.wait_for("Ready to accept")
        self.client = redis.Redis.from_url(self.url)

    @staticmethod
    def key(name):
        return f"cleave:{PROTOCOL}:{name}"

    def queued(self):
        return sum(map(self.client.zcard, self.client.keys(self.key("queue:*"))))

    def claims(self):
        """The keys that exist only while a request has, or waits for, a slot."""
        lasting = b"epoch version members alive lost ready open backlog turns avoid placed tokenized".split()
        lasting += b"index indexed indexer indexers".split()
        return [key for key in self.client.keys("*") if key.split(b":")[2] not in lasting]
