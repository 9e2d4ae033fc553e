"""Compose's services, as `docker compose config` reads them, run from the images."""

import contextlib
import json
import os

import pytest

from tests.cluster.launch import SMOL, ClusterApi, until
from tests.images.building import run
from tests.images.containers import Container, Sandbox, make_volume
from tests.kubernetes.tools import ROOT, tool

pytestmark = pytest.mark.images

SECRETS = {"CLEAVE_API_KEY": "the-key", "CLEAVE_CLUSTER_SECRET": "s" * 20, "REDIS_PASSWORD": "a/b#c%41?d@e:f"}
IMAGES = {"worker": "cleave:next", "frontend": "cleave-frontend:next"}


class Service:
    def __init__(self, spec, sandbox, images, volumes, more):
        assert spec["read_only"]
        image = images[spec.get("image") or IMAGES[spec["build"]["target"]]]
        name = (spec.get("user") or image.config["User"]).partition(":")[0]
        accounts = [line.split(":") for line in (image.root / "etc/passwd").read_text().splitlines()]
        user, group = next(map(int, account[2:4]) for account in accounts if name in (account[0], account[2]))
        mounts = {path: (make_volume(sandbox.folder / path[1:], mode=0o1777), False) for path in spec["tmpfs"]}
        for volume in spec.get("volumes", []):
            like = (image.root / volume["target"][1:]).stat()  # a named volume takes after the image's folder
            source = make_volume(volumes / volume["source"], like.st_uid, like.st_gid, like.st_mode & 0o777)
            mounts[volume["target"]] = (source, False)

        def start(command):
            words = [word.replace("$$", "$") for word in command]
            return Container(sandbox, image, words, spec.get("environment", {}) | more, user, group, mounts)

        self.process = start((spec.get("entrypoint") or image.config.get("Entrypoint") or []) + spec["command"])
        self._start, self._check, self._log = start, spec.get("healthcheck"), sandbox.folder / "log"

    def healthy(self):
        assert self.process.poll() is None, self._log.read_text()
        return not self._check or self._start(self._check["test"][1:]).wait() == 0


def test_compose_serves_with_two_decode_workers_and_stops_cleanly(network, images, hub, folder, store):
    command = [tool("docker-compose", "compose"), "--file", ROOT / "deploy/compose.yaml", "config", "--format", "json"]
    specs = json.loads(run(*command, env=os.environ | SECRETS))["services"]
    addresses = {name: next(network.addresses) for name in (*specs, "decode-2")}
    with contextlib.ExitStack() as stack:
        services = {}
        for name, address in addresses.items():
            sandbox = Sandbox(network, folder / f"cleave-{name}", address, addresses)
            services[name] = Service(specs[name.removesuffix("-2")], sandbox, images, store, {"HF_ENDPOINT": hub})
            stack.callback(services[name].process.kill)
        api = ClusterApi()
        api.connect(f"http://{addresses['gateway']}:8000", SECRETS["CLEAVE_API_KEY"])
        until(lambda: any(each.process.poll() is not None for each in services.values()) or api.healthy(), 1800)
        for service in services.values():
            until(service.healthy, 1800)

        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = api.client.chat.completions.create(model=SMOL, messages=messages, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        assert len(api.members("decode")) == 2
        until(lambda: any(member["blocks_received"] for member in api.members("decode")))

        for name in sorted(services, key="redis".__eq__):
            services[name].process.terminate()
            assert services[name].process.wait(60) == 0, name
