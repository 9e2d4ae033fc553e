"""Stands in for a kubelet and kube-proxy: runs a namespace's pods as local processes.

A container gets its own command, arguments, variables and secrets, and must pass its own probes. In place of an
image, it runs this checkout. In place of a network, each pod and Service has an address in 127.0.0.0/8.
"""

import asyncio
import contextlib
import itertools
import math
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx

from tests.kubernetes.plane import role_of

_NETWORK = f"127.{random.SystemRandom().randrange(16, 250)}"  # apart from other runs on this host
_ADDRESSES = (f"{_NETWORK}.{high}.{low}" for high, low in itertools.product(range(256), range(1, 255)))
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
_FROM_HOST = re.compile(
    r"(?i)SSL_CERT_\w+|\w+_PROXY|HF_ENDPOINT|HF_HUB_\w+|PYTHONPATH"
)  # the ways to the hub and the code
_TICK = 0.25  # seconds


def expand(text, variables):
    """Kubernetes' own rule: $(NAME) is a variable defined earlier, and $$ is a dollar."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


class Pod:
    """One that has no process. It is ready at once, and gone as soon as it is deleted."""

    exit_code = None
    ready = True
    log = ""

    def __init__(self, manifest):
        self.name, self.role, self.address = manifest["metadata"]["name"], role_of(manifest), next(_ADDRESSES)
        self.labels, self.spec = manifest["metadata"]["labels"], manifest["spec"]
        self.container = self.spec["containers"][0]
        self.leaving = False

    def port(self, name):
        return next(port["containerPort"] for port in self.container["ports"] if port["name"] == name)

    def probe(self):
        pass

    def stop(self, grace):
        self.exit_code = 0

    def kill(self):
        """Ends whatever is left of it."""


class RunningPod(Pod):
    def __init__(self, manifest, node):
        super().__init__(manifest)
        self.ready = False
        self._node, self._folder = node, node.folder / self.name
        self._folder.mkdir(exist_ok=True)  # each `helm test` has a pod of one name
        self._started, self._next = False, 0
        self.stopped_at = None
        self.process = self._launch()

    def _launch(self):
        node, variables = self._node, self.variables(self.container)
        words = [expand(word, variables) for word in self.container["command"] + self.container.get("args", [])]
        env = {name: value for name, value in os.environ.items() if _FROM_HOST.fullmatch(name)}
        env |= {"PATH": _PATH, "HOME": str(self._folder), "TMPDIR": str(self._folder)}
        env |= {name: self._localized(value) for name, value in variables.items()}
        if self.spec["automountServiceAccountToken"]:
            token = node.namespace.token(self.spec["serviceAccountName"])
            env["KUBECONFIG"] = str(node.namespace.plane.write_kubeconfig(token))
        with (self._folder / "log").open("wb") as log:
            words[0] = shutil.which(words[0], path=_PATH)
            return subprocess.Popen(words, env=env, stdout=log, stderr=log, cwd=self._folder, start_new_session=True)

    @property
    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    @property
    def exit_code(self):
        return self.process.poll()

    def passes(self, kind):
        probe = self.container[kind]
        try:
            if "tcpSocket" in probe:
                socket.create_connection((self.address, self.port(probe["tcpSocket"]["port"])), 1).close()
                return True
            url = f"http://{self.address}:{self.port(probe['httpGet']['port'])}{probe['httpGet']['path']}"
            return self._node.http.get(url, timeout=probe["timeoutSeconds"]).is_success
        except (OSError, httpx.TransportError):
            return False

    def probe(self):
        if "readinessProbe" in self.container and time.monotonic() >= self._next:
            self._started = self._started or self.passes("startupProbe")
            self.ready = self._started and self.passes("readinessProbe") and self.passes("livenessProbe")
            self._next = time.monotonic() + self.container["readinessProbe"]["periodSeconds"]

    def stop(self, grace):
        if self.stopped_at is None:
            self.stopped_at = time.monotonic()
            self.process.terminate()
        elif time.monotonic() > self.stopped_at + grace:
            self.process.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def variables(self, container):
        namespace, known = self._node.namespace, {}
        for secret in (source["secretRef"]["name"] for source in container.get("envFrom", [])):
            known |= {key: namespace.secret(key, secret) for key in namespace.get(f"secrets/{secret}")["data"]}
        for variable in container.get("env", []):
            if (value := self._value(variable, known)) is not None:
                known[variable["name"]] = value
        return known

    def _value(self, variable, known):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key, **rest}}}:
                missing = rest.get("optional") and key not in self._node.namespace.get(f"secrets/{secret}")["data"]
                return None if missing else self._node.namespace.secret(key, secret)
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return self.address
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}:
                cores = self.container["resources"]["requests"]["cpu"]
                return str(math.ceil(int(cores[:-1]) / 1000) if cores.endswith("m") else int(cores))
        return expand(variable.get("value", ""), known)

    def _localized(self, value):
        """Does what the pod's own network, DNS and mounts would."""
        if value == "0.0.0.0":
            return self.address
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        for mount in self.container.get("volumeMounts", []):
            if Path(value).is_relative_to(mount["mountPath"]):
                claim = volumes[mount["name"]].get("persistentVolumeClaim")
                folder = self._node.claims[claim["claimName"]] if claim else self._folder / mount["name"]
                folder.mkdir(exist_ok=True)
                return str(folder / Path(value).relative_to(mount["mountPath"]))
        return re.sub(r"(?<=[@/])x-cleave-\w+(?=:)", lambda found: self._node.service(found[0]), value)


class Node:
    """`runs` says which roles get a process. `claims` gives each volume claim's folder."""

    def __init__(self, namespace, folder, claims=None, runs=lambda role: True):
        self.namespace, self.folder, self.claims, self._runs = namespace, folder, claims or {}, runs
        self.http = httpx.Client(trust_env=False)
        self.history = {}  # every pod that there has been, by uid
        self._reported, self._services, self._servers = {}, {}, []
        self._stop, self._error = threading.Event(), None
        self._loop = asyncio.new_event_loop()
        self._threads = [threading.Thread(target=target) for target in (self._loop.run_forever, self._work)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        self._threads[1].join()
        for pod in self.history.values():
            pod.kill()
        if kind is not None:
            print(self.logs(), file=sys.stderr)
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._threads[0].join()
        self._loop.close()
        self.http.close()
        if self._error:
            raise self._error

    def pods(self, role=None):
        if self._error:
            raise self._error
        pods = list(self.history.values())
        return [pod for pod in pods if role in (None, pod.role) and pod.exit_code is None and not pod.leaving]

    def logs(self):
        return "\n".join(f"--- {pod.name}\n{pod.log[-2500:]}" for pod in list(self.history.values()))

    def settled(self):
        """Whether every Deployment has all its pods ready and up to date, and no other pod is left."""
        crashed = [pod.name for pod in list(self.history.values()) if pod.exit_code and not pod.leaving]
        assert not crashed, f"{crashed}\n{self.logs()}"
        wanted = 0
        for deployment in self.namespace.items("deployments"):
            status, replicas = deployment["status"], deployment["spec"]["replicas"]
            counts = {status.get(count) for count in ("replicas", "updatedReplicas", "readyReplicas")}
            if status.get("observedGeneration") != deployment["metadata"]["generation"] or counts != {replicas}:
                return False
            wanted += replicas
        return len(self.pods()) == len(self.namespace.items("pods")) == wanted

    def service(self, name):
        """The address of a Service, which passes each connection to one of its ready pods."""
        if name not in self._services:
            address, spec = next(_ADDRESSES), self.namespace.get(f"services/{name}")["spec"]
            for port in spec["ports"]:
                serving = asyncio.start_server(self._proxy(spec["selector"], port["targetPort"]), address, port["port"])
                self._servers.append(asyncio.run_coroutine_threadsafe(serving, self._loop).result())
            self._services[name] = address
        return self._services[name]

    def _proxy(self, selector, port):
        turns = itertools.count()

        async def copy(reader, writer):
            with contextlib.suppress(OSError), contextlib.closing(writer):
                while data := await reader.read(1 << 16):
                    writer.write(data)
                    await writer.drain()

        async def connect(reader, writer):
            with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
                if pods := [pod for pod in self.pods() if pod.ready and selector.items() <= pod.labels.items()]:
                    pod = pods[next(turns) % len(pods)]
                    back, onward = await asyncio.open_connection(pod.address, pod.port(port))
                    await asyncio.gather(copy(reader, onward), copy(back, writer))

        return connect

    async def _close(self):
        for server in self._servers:
            server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _work(self):
        try:
            while not self._stop.wait(_TICK):
                self._tick()
        except Exception as error:
            self._error = error

    def _tick(self):
        for manifest in self.namespace.items("pods"):
            self._tend(manifest)

    def _start(self, manifest):
        return RunningPod(manifest, self) if self._runs(role_of(manifest)) else Pod(manifest)

    def _tend(self, manifest):
        metadata = manifest["metadata"]
        uid, resource = metadata["uid"], f"pods/{metadata['name']}"
        if uid not in self.history:
            binding = {"metadata": {"name": metadata["name"]}, "target": {"kind": "Node", "name": "local"}}
            if not self.namespace.plane.api.post(self.namespace.path(f"{resource}/binding"), json=binding).is_success:
                return  # deleted meanwhile
            self.history[uid] = self._start(manifest)
        pod = self.history[uid]
        if "deletionTimestamp" in metadata:
            pod.leaving = True
            pod.stop(metadata["deletionGracePeriodSeconds"])
            if pod.exit_code is not None:
                pod.kill()
                self.namespace.call("DELETE", resource, {"gracePeriodSeconds": 0})
                return
        pod.probe()
        finished = pod.spec["restartPolicy"] == "Never" and pod.exit_code is not None
        status = {
            "phase": ("Failed" if pod.exit_code else "Succeeded") if finished else "Running",
            "podIP": pod.address,
            "podIPs": [{"ip": pod.address}],
            "conditions": [{"type": "Ready", "status": str(pod.ready and pod.exit_code is None)}],
        }
        if self._reported.get(uid) != status:
            self.namespace.call("PATCH", f"{resource}/status", {"status": status})
            self._reported[uid] = status
