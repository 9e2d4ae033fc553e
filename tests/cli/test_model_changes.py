"""A model's files change under a running `cleave serve`, and then its services restart."""

import json
import os
import shutil
import signal
import threading

import pytest

from cleave.settings import MODEL_SERVICES
from tests.checkpoint.test_hub import COMMIT, Hub
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import Cluster, until

SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
PATIENCE = ("--recovery-timeout", 300)


def other_version(folder):
    """The same shapes, with other weights and other defaults."""
    tiny_checkpoint("llama", folder, shards=2, chat_template="{{ messages[0].content }} and more")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.9}))
    for name in SHARDS:
        content = (folder / name).read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        (folder / name).write_bytes(content[:start] + content[start + 2 :] + content[start : start + 2])
    return folder


def answer(cluster):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0, "logprobs": True}
    reply = cluster.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    assert reply["model"] == cluster.model
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["logprobs"]


def kill(cluster, *roles):
    pids = {member["pid"] for member in cluster.members() if member["role"] in roles}
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    return pids


def restart(cluster, *roles):
    old = kill(cluster, *roles)
    until(lambda: len([member for member in cluster.members() if member["pid"] not in old]) == 5)


def test_the_started_version_outlives_its_files(tmp_path):
    folder, template = tiny_checkpoint("llama", tmp_path / "model", shards=2), tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }}")
    with Cluster("--chat-template", template, *PATIENCE, model=folder) as cluster:
        before, new = answer(cluster), other_version(tmp_path / "new")
        template.write_text("Something else: {{ messages[0].content }}")
        for name in ("tokenizer_config.json", "generation_config.json"):
            shutil.copyfile(new / name, folder / name)  # in place
        (folder / "config.json").write_text("{")
        (new / SHARDS[0]).replace(folder / SHARDS[0])
        (folder / SHARDS[1]).unlink()
        restart(cluster, *MODEL_SERVICES)
        assert answer(cluster) == before
        cluster.wait_for("The version that was started is still served")
        assert "Moving" not in cluster.log


@pytest.mark.chaos
def test_the_started_commit_outlives_the_hub_and_its_cache(tmp_path):
    tiny_checkpoint("llama", tmp_path / "some/model", shards=2)
    hub, cache = Hub(tmp_path), tmp_path / "hub/models--some--model"
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(cache.parent)}
    with Cluster(*PATIENCE, model="some/model", env=env | {"no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}) as cluster:
        before = answer(cluster)
        hub.stop()
        newer = other_version(cache / "snapshots" / COMMIT.replace("c", "d"))
        (cache / "refs/main").write_text(newer.name)
        restart(cluster, "decode", "preprocessor")
        assert answer(cluster) == before
        shutil.rmtree(cache)
        restart(cluster, *MODEL_SERVICES)
        assert answer(cluster) == before


@pytest.mark.chaos
def test_overwritten_weights_move_the_whole_cluster_once_they_are_whole(tmp_path):
    folder, new = tiny_checkpoint("llama", tmp_path / "model", shards=2), other_version(tmp_path / "new")
    with Cluster(model=new) as fresh:
        expected = answer(fresh)
    with Cluster(*PATIENCE, model=folder) as cluster:
        before = answer(cluster)
        assert before != expected
        with (folder / SHARDS[0]).open("r+b") as shard:
            shard.write((folder / SHARDS[0]).read_bytes())  # the same again is no loss
        restart(cluster, "decode")
        assert "Moving" not in cluster.log
        (folder / SHARDS[0]).write_bytes((new / SHARDS[0]).read_bytes()[:5000])
        restart(cluster, "postprocessor")  # it reads no weights
        assert answer(cluster) == before

        kill(cluster, "prefill")
        cluster.wait_for("Moving all its services(.|\n)*Waiting for a version.*is truncated")
        assert answer(cluster) == before  # running workers hold their own copies

        shutil.copyfile(new / SHARDS[0], folder / SHARDS[0])  # and then the copying pauses
        cluster.wait_for("now serves the new version")
        shutil.copytree(new, folder, dirs_exist_ok=True)
        cluster.wait_for("changed again(.|\n)*now serves the new version")
        assert answer(cluster) == expected
        assert len(cluster.members()) == 5
        assert "Traceback" not in cluster.log


@pytest.mark.chaos
def test_a_request_waits_out_a_move(tmp_path):
    folder = tiny_checkpoint("llama", tmp_path / "model", shards=2)
    with Cluster(*PATIENCE, model=folder) as cluster:
        before = answer(cluster)
        shutil.copytree(other_version(tmp_path / "new"), folder, dirs_exist_ok=True)
        kill(cluster, "decode")
        during = answer(cluster)
        cluster.wait_for("now serves the new version")
        assert before != during == answer(cluster)
