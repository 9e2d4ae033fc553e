"""One release of the chart with a real model, its pods run from the images under its network policies."""

import json
import shutil
from pathlib import Path

import pytest

from cleave.settings import WORKERS
from tests.cluster.launch import SMOL, until
from tests.images.node import ImageNode
from tests.kubernetes.plane import Namespace
from tests.kubernetes.test_pods import open_api

pytestmark = pytest.mark.images

SECRETS = {"api-key": "the-key", "cluster-secret": "s" * 20, "redis-password": "a/b#c%41?d@e:f $(g) $$"}
# Prints which of the addresses that it is given take a connection.
KNOCK = """
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor

def is_open(address):
    try:
        socket.create_connection(tuple(address), 3).close()
    except OSError:
        return False
    return True

addresses = json.loads(sys.argv[1])
print(json.dumps([each for each, found in zip(addresses, ThreadPoolExecutor(64).map(is_open, addresses)) if found]))
"""


@pytest.fixture(scope="module")
def node(plane, network, images, hub, folder, store):
    namespace = Namespace(plane)
    namespace.call("POST", "secrets", {"metadata": {"name": "keys"}, "stringData": SECRETS})
    namespace.call("POST", "secrets", {"metadata": {"name": "hub"}, "stringData": {"HF_ENDPOINT": hub}})
    beside = {"image": "cleave-frontend:next", "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}]}
    values = {
        "model": SMOL,
        "image": {"tag": "next"},
        "auth": {"existingSecret": "keys"},
        "cache": {"existingClaim": "cache"},
        "envFrom": [{"secretRef": {"name": "hub"}}],
        "commonLabels": {"team": "search"},
        "serviceAccount": {"name": "llm", "annotations": {"identity.example/role": "reader"}},
        "networkPolicy": {"monitors": [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]},
        "gateway": {
            "initContainers": [beside | {"name": "first", "command": ["sh", "-c", "echo prepared > /tmp/note"]}],
            "sidecars": [beside | {"name": "beside", "command": ["sh", "-c", "cat /tmp/note; exec sleep inf"]}],
        },
        "decode": {"replicas": 2, "maxReplicas": 2},
        "prefill": {"maxReplicas": 1},
        "settings": {"shutdown-delay": 0, "local-prefill-tokens": 0},
    }
    with ImageNode(namespace, folder, {"cache": store / "cache"}, network, images) as running:
        namespace.apply(values)
        until(running.settled, 1800, running.logs)
        yield running


def test_a_stream_s_kv_crosses_between_pods_and_helm_test_passes(node):
    api = open_api(node, SECRETS["api-key"])
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = api.client.chat.completions.create(
        model=SMOL, messages=messages, temperature=0, max_tokens=12, stream=True
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    until(lambda: any(member["blocks_received"] for member in api.members("decode")))
    assert "Succeeded" in node.namespace.helm("test", "x")
    until(lambda: node.namespace.get("leases/x-cleave-controller")["spec"].get("holderIdentity"))
    assert not node.dropped()


def test_prefill_takes_a_reply_s_kv_from_the_decode_worker_that_made_it(node):
    client, (prefill,) = open_api(node, SECRETS["api-key"]).client, node.pods("prefill")
    options = {"model": SMOL, "temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
    prompt = list(range(1000, 1020))
    reply = client.completions.create(prompt=prompt, max_tokens=100, **options).choices[0].completion_token_ids
    second = client.completions.create(prompt=prompt + reply + list(range(2000, 2100)), max_tokens=1, **options)
    assert second.usage.prompt_tokens_details.cached_tokens > 100
    metrics = f"http://{prefill.address}:{prefill.port('metrics')}/metrics"
    until(lambda: 'tier="peer"' in node.http.get(metrics).text, 10)
    assert not node.dropped()


def test_each_container_is_closed_in(node):
    pods = node.pods()
    for kind in ("net", "pid", "ipc", "mnt"):
        assert len({Path(f"/proc/{pod.process.pid}/ns/{kind}").readlink() for pod in pods}) == len(pods)
    for pod in pods:
        assert (pod.process.status("Uid"), int(pod.process.status("CapEff"), 16)) == ("10001", 0)
        mounts = [line.split() for line in Path(f"/proc/{pod.process.pid}/mounts").read_text().splitlines()]
        writable = {path for _, path, _, options, *_ in mounts if options.startswith("rw")}
        declared = {mount["mountPath"] for mount in pod.container.get("volumeMounts", [])}
        assert {path for path in writable if not path.startswith(("/dev/", "/proc"))} <= declared
        assert not [line for line in pod.log.splitlines() if "Read-only" in line or "Permission denied" in line]


def test_an_init_container_runs_before_a_sidecar(node):
    assert all("prepared" in pod.log for pod in node.pods("gateway"))


def reached_by(node, name, labels):
    """The roles and ports that a pod with these labels can connect to."""
    ports = {
        (pod.address, port["containerPort"]): (pod.role, port["name"])
        for pod in node.pods()
        for port in pod.container["ports"]
    }
    model = node.pods("gateway")[0]
    container = {key: model.container[key] for key in ("name", "image", "securityContext")}
    spec = {key: model.spec[key] for key in ("securityContext", "serviceAccountName")} | {
        "restartPolicy": "Never",
        "containers": [container | {"command": ["python", "-c", KNOCK, json.dumps(list(ports))]}],
    }
    node.namespace.call("POST", "pods", {"metadata": {"name": name, "labels": labels}, "spec": spec})
    (pod,) = until(lambda: [pod for pod in list(node.history.values()) if pod.name == name])
    assert pod.process.wait(120) == 0, pod.log
    node.namespace.call("DELETE", f"pods/{name}")
    until(node.settled)
    return {ports[tuple(address)] for address in json.loads(pod.log)}


def test_the_policies_open_each_port_only_to_its_callers(node):
    public = {("gateway", "http"), ("gateway", "grpc")}
    assert reached_by(node, "outsider", {"app": "other"}) == public
    assert {pod.name for pod, _, _ in node.dropped()} == {"outsider"}
    metrics = {(pod.role, "metrics") for pod in node.pods() if pod.role != "redis"}
    assert reached_by(node, "monitor", {"app": "prometheus"}) == public | metrics
    workers = {(role, port) for role in WORKERS for port in ("peers", "kv")}
    for role, more in (("decode", set()), ("prefill", {("preprocessor", "peers")})):
        labels = {key: value for key, value in node.pods(role)[0].labels.items() if key != "pod-template-hash"}
        assert reached_by(node, f"like-{role}", labels) == public | workers | more | {("redis", "redis")}


def test_pods_start_with_a_cold_and_with_a_warm_cache(node):
    """One at a time, beside idle others."""

    def restart(role):
        before = node.pods()
        node.namespace.call("DELETE", f"pods/{node.pods(role)[0].name}")
        until(lambda: set(node.pods()) - set(before) and node.settled(), 1800, node.logs)
        (pod,) = set(node.pods()) - set(before)
        return pod

    for role in ("gateway", "preprocessor", "decode"):
        for entry in node.claims["cache"].iterdir():
            shutil.rmtree(entry)
        for cache in ("cold", "warm"):
            pod = restart(role)
            peak = int(pod.process.status("VmHWM")) / 1024
            print(f"{role}, {cache}: ready after {pod.ready_after:.1f} s, with at most {peak:.0f} MiB")
            assert peak < float(pod.container["resources"]["limits"]["memory"].removesuffix("Gi")) * 1024
    assert "Succeeded" in node.namespace.helm("test", "x")
