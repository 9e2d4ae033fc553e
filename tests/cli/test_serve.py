"""`cleave serve`: how it starts, fails to start, and ends."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cleave.settings import SERVICES
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE, Cluster, until


@pytest.fixture
def tiny(tmp_path):
    return tiny_checkpoint("llama", tmp_path / "tiny")


def refusal(*flags):
    result = subprocess.run([*CLEAVE, "serve", "--port", "0", *map(str, flags)], capture_output=True, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert result.stderr.endswith(line + "\n")
    return line


def test_a_service_ends_when_its_launchers_socket_closes(tiny):
    ours, theirs = socket.socketpair()
    command = [*CLEAVE, "preprocessor", "--launcher-socket", str(theirs.fileno())]
    with socket.create_server(("127.0.0.1", 0)) as silent_redis, theirs:
        settings = {"model": str(tiny), "redis_url": f"redis://127.0.0.1:{silent_redis.getsockname()[1]}"}
        with ours:
            ours.sendall(json.dumps(settings).encode() + b"\n")
        ended = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (1, "")


def test_a_taken_port_is_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flag in ("--port", "--grpc-port"):
            assert f"127.0.0.1:{port}: Address already in use" in refusal("--model", tiny, flag, port)


def test_an_unknown_model_or_architecture_or_too_little_memory_is_one_line(tiny, tmp_path):
    assert "nowhere" in refusal("--model", tmp_path / "nowhere")
    assert "Not enough memory" in refusal("--model", tiny, "--kv-cache-memory-bytes", "900TiB")
    (tiny / "config.json").write_text(json.dumps({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}))
    assert "mamba" in refusal("--model", tiny).lower()


def test_what_stops_several_services_from_starting_is_said_once(tiny):
    assert "no.such:Class" in refusal("--model", tiny, "--decode", 2, "--logits-processors", "no.such:Class")


def test_five_processes_serve_and_the_prompt_is_handed_over(cluster):
    assert sorted(member["role"] for member in cluster.members()) == sorted(SERVICES)
    assert len({member["pid"] for member in cluster.members()}) == 5

    def moved():
        cluster.wait_idle()
        return cluster.members("prefill")[0]["blocks_sent"], cluster.members("decode")[0]["blocks_received"]

    sent, received = moved()
    cluster.client.completions.create(model=cluster.model, prompt=list(range(7000, 7321)), max_tokens=1)
    assert moved() == (sent + 21, received + 21)  # on a CPU, with the block of the last token


def test_the_front_end_loads_no_paddle_and_everything_listens_on_loopback(cluster):
    for member in cluster.members():
        process = psutil.Process(member["pid"])
        paddle = any("/paddle/" in region.path for region in process.memory_maps())
        assert paddle == (member["role"] in ("prefill", "decode"))
        listening = {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
        assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_behind_even_beside_another_cluster_and_without_redis_server(
    cluster, tiny, tmp_path_factory, number
):
    scratch, bare = tmp_path_factory.mktemp("t"), number == signal.SIGINT
    command, env = CLEAVE, {"TMPDIR": str(scratch)}
    if bare:
        command = [sys.executable, "-c", "import shutil; shutil.which = lambda *_, **__: None; import cleave.__main__"]
    with Cluster(model=tiny, env=env, command=command) as second:
        assert ("embedded Redis" in second.log) == bare
        assert second.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2}).status_code == 200
        assert [folder.stat().st_mode & 0o777 for folder in scratch.glob("cleave-*")] == [0o700]
        children = psutil.Process(second.process.pid).children(recursive=True)
        assert len(children) == 6
        if number == signal.SIGKILL:
            children[-1].suspend()  # it could not notice the launcher's end by itself
        second.process.send_signal(number)
        status = second.process.wait()
        until(lambda: not any(Path(f"/proc/{child.pid}/fd/0").exists() for child in children))
        if number != signal.SIGKILL:
            assert (status, list(scratch.iterdir())) == (0, [])
            assert "Traceback" not in second.log
    assert cluster.healthy()
