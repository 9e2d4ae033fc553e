"""The rendered containers run as local processes, and a real Deployment controller rolls them under load."""

import contextlib
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from cleave.settings import MODEL_SERVICES, SERVICES, Settings
from tests.adapters.folders import write_adapter, write_base
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import SMOL, ClusterApi, until
from tests.kubernetes.monitoring import Prometheus, alert_queries, dashboard_queries
from tests.kubernetes.node import Node

pytestmark = pytest.mark.kubernetes

PROMPTS = [f"{topic}, and some more of it. " * 4 for topic in ("Rivers", "Bread", "Chess")]
TOKENS = 120


@pytest.fixture
def cache(tmp_path):
    """The cache volume, with this host's downloads and compiled kernels already in it."""
    for name, kept in {"huggingface/hub": Path(HF_HUB_CACHE), ".cache/cleave": Settings().cache_folder}.items():
        kept.mkdir(parents=True, exist_ok=True)
        link = tmp_path / "cache" / name
        link.parent.mkdir(parents=True)
        link.symlink_to(kept)
    return tmp_path / "cache"


def open_api(node, key=None):
    endpoint = ClusterApi()
    endpoint.connect(f"http://{node.service('x-cleave-gateway')}:8000", key or node.namespace.secret("api-key"))
    return endpoint


def test_a_default_install_serves_is_closed_and_has_every_metric_that_is_named(namespace, tmp_path, cache):
    with Node(namespace, tmp_path, {"cache": cache}) as node:
        namespace.apply({"model": SMOL, "cache": {"existingClaim": "cache"}})
        until(node.settled, 900)
        endpoint = open_api(node)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = endpoint.client.chat.completions.create(model=SMOL, messages=question, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        assert endpoint.http.get("/v1/models", headers={"Authorization": "Bearer guess"}).status_code == 401
        assert "Succeeded" in namespace.helm("test", "x")
        until(lambda: any(member["blocks_received"] for member in endpoint.members("decode")))

        with Prometheus([pod for pod in node.pods() if pod.role != "redis"], tmp_path) as prometheus:
            names = set(re.findall(r"\b(?:cleave|process)_\w+", " ".join(alert_queries())))

            def unanswered():
                return [query for query in (*names, *dashboard_queries(SMOL)) if not prometheus.query(query)]

            until(lambda: not unanswered(), what=lambda: str(unanswered()))


class Traffic(contextlib.ExitStack):
    """Clients that keep their connections and never retry. `replies` holds each one's prompt and result."""

    def __init__(self, endpoint):
        super().__init__()
        self._client, self.replies = endpoint.client, []

    def ask(self, prompt, model="tiny"):
        extra = {"ignore_eos": True, "return_token_ids": True}
        chunks = self._client.completions.create(
            model=model, prompt=prompt, max_tokens=TOKENS, temperature=0, stream=True, extra_body=extra
        )
        return tuple(token for chunk in chunks for token in chunk.choices[0].completion_token_ids or ())

    def embed(self, prompt):
        return len(self._client.embeddings.create(model="tiny", input=prompt).data)

    def answers(self):
        return {prompt: self.ask(prompt) for prompt in PROMPTS}

    def start(self):
        stop = threading.Event()

        def keep_asking(prompt):
            for turn in itertools.takewhile(lambda _: not stop.wait(0.2), itertools.count()):
                try:
                    self.replies.append((prompt, self.ask(prompt)))
                    assert turn % 3 or self.embed(prompt) == 1
                except openai.OpenAIError as error:
                    self.replies.append((prompt, error))

        threads = self.enter_context(ThreadPoolExecutor(len(PROMPTS)))
        for client in [threads.submit(keep_asking, prompt) for prompt in PROMPTS]:
            self.callback(client.result)
        self.callback(stop.set)
        until(lambda: self.replies)


@pytest.mark.parametrize("change", ["revision", "code"])
def test_a_rolling_upgrade_loses_no_request_and_mixes_no_fingerprints(namespace, tmp_path, cache, change):
    claims = {"models": tmp_path / "models", "cache": cache}
    for name, theta in (("old", 10_000.0), ("new", 3.0)):  # one KV layout, so only the fingerprint keeps them apart
        (claims["models"] / name).mkdir(parents=True)
        tiny_checkpoint("llama", claims["models"] / name, rope_theta=theta)
    settings = {"served-model-name": ["tiny"], "threads": 1, "shutdown-delay": 6, "enable-prefix-caching": False}
    values = {
        "model": "/models/old",
        "settings": settings,
        "cache": {"existingClaim": "cache"},
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        "controller": {"enabled": False},
        "decode": {"replicas": 2},
    } | {role: {"replicas": 1} for role in ("gateway", "preprocessor", "postprocessor")}
    # New code restarts the gateway too, and here it also brings a new fingerprint for the same model.
    changes = {
        "revision": {"model": "/models/new"},
        "code": {"image": {"tag": "next"}, "settings": settings | {"block-size": 32}},
    }
    with Node(namespace, tmp_path, claims) as node:
        namespace.apply(values)
        until(node.settled, 900)
        old_pods, endpoint = node.pods(), open_api(node)
        with Traffic(endpoint) as traffic:
            before = traffic.answers()
            traffic.start()
            namespace.apply(values | changes[change])
            until(node.settled, 900)
            count = len(traffic.replies)
            until(lambda: len(traffic.replies) > count + len(PROMPTS))
        after = traffic.answers()

        print(f"{len(traffic.replies)} streams during the upgrade")
        assert [reply for _, reply in traffic.replies if isinstance(reply, Exception)] == []
        assert all(
            len(reply) == TOKENS and reply in (before[prompt], after[prompt]) for prompt, reply in traffic.replies
        )
        if change == "revision":
            assert all(before[prompt] != after[prompt] for prompt in PROMPTS)
        replaced = [pod for pod in old_pods if pod.leaving]
        assert {pod.role for pod in replaced} == set(MODEL_SERVICES if change == "revision" else SERVICES)
        assert [pod.exit_code for pod in replaced] == [0] * len(replaced)
        # A prefill worker refuses a decode worker of another fingerprint, and the refusal would be logged.
        assert not [pod.name for pod in node.history.values() if "has the fingerprint" in pod.log]
        endpoint.wait_idle()


def test_listed_models_come_and_go_while_the_others_serve(namespace, tmp_path, cache):
    claims = {"models": tmp_path / "models", "cache": cache, "kv": tmp_path / "kv"}
    write_base("default", claims["models"] / "llama")
    tiny_checkpoint("bert", claims["models"] / "bert")
    tiny = {
        "name": "tiny",
        "model": "/models/llama",
        "settings": {"lora-modules": [{"name": "tuned", "path": str(write_adapter("default", tmp_path / "tuned"))}]},
        "kvTiers": {"disk": {"enabled": True, "existingClaim": "kv"}},
    }
    others = [
        {"name": "embedder", "model": "/models/bert", "decode": {"enabled": False}},
        {"name": "reranker", "model": "cross-encoder/ms-marco-MiniLM-L6-v2", "decode": {"enabled": False}},
    ]
    values = {
        "settings": {"threads": 1},
        "cache": {"existingClaim": "cache"},
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        "controller": {"enabled": False},
    } | {role: {"replicas": 1} for role in ("gateway", "preprocessor", "postprocessor")}
    with Node(namespace, tmp_path, claims) as node:
        namespace.apply(values | {"models": [tiny]})
        until(node.settled, 900)
        first_pods, endpoint = node.pods(), open_api(node)

        def names():
            return [model.id for model in endpoint.client.models.list()]

        with Traffic(endpoint) as traffic:
            answers = traffic.answers()
            assert traffic.ask(PROMPTS[0], "tuned") != answers[PROMPTS[0]]
            traffic.start()
            namespace.apply(values | {"models": [tiny, *others]})
            until(node.settled, 900)
            assert (names()[0], sorted(names())) == ("tiny", ["embedder", "reranker", "tiny", "tuned"])
            assert "Succeeded" in namespace.helm("test", "x")
            namespace.apply(values | {"models": [tiny]})
            until(lambda: node.settled() and names() == ["tiny", "tuned"])
        assert all(reply == answers[prompt] for prompt, reply in traffic.replies)
        assert node.pods() == first_pods
        until(lambda: any(path.is_file() and path.stat().st_size > 1000 for path in claims["kv"].rglob("*")))
