"""How `cleave serve` stops, as its clients and its terminal see it."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE, Cluster, until

ROOT = Path(__file__).parents[2]
# The reply that outlasts any grace period. A tiny model would soon finish even a long one.
ENDLESS = {"max_tokens": 30_000, "n": 8}


@pytest.fixture
def tiny(tmp_path):
    return tiny_checkpoint("llama", tmp_path / "tiny", max_position_embeddings=32768)


class ByMake(Cluster):
    def command_line(self, _, model, flags):
        variables = [f"BIN={Path(sys.executable).parent}", f"MODEL={model}", f"ARGS={' '.join(map(str, flags))}"]
        return ["setsid", "make", "-C", ROOT, "-o", "install", "run", *variables]


@contextlib.contextmanager
def begun(cluster, **fields):
    """The events of a stream that has had its first."""
    body = {"prompt": "Hi", "stream": True, "ignore_eos": True, "stream_options": {"include_usage": True}} | fields
    with cluster.http.stream("POST", "/v1/completions", json=body) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        next(events)
        yield events


def gone(processes):
    return not any(Path(f"/proc/{process.pid}/fd/0").exists() for process in processes)


@pytest.mark.parametrize(
    ("kind", "send", "number"),
    [
        (ByMake, os.killpg, signal.SIGTERM),  # make passes it on, so it comes twice
        pytest.param(ByMake, os.killpg, signal.SIGINT, marks=pytest.mark.chaos),
        pytest.param(ByMake, os.kill, signal.SIGTERM, marks=pytest.mark.chaos),
        pytest.param(Cluster, os.kill, signal.SIGTERM, marks=pytest.mark.chaos),
        pytest.param(Cluster, os.kill, signal.SIGINT, marks=pytest.mark.chaos),
        pytest.param(Cluster, os.kill, signal.SIGHUP, marks=pytest.mark.chaos),
    ],
)
def test_a_signal_lets_streams_end_whole_or_with_an_error_event(tiny, kind, send, number):
    with kind("--grace-period", 6, model=tiny) as cluster:
        processes = psutil.Process(cluster.process.pid).children(recursive=True)
        decode = psutil.Process(cluster.members("decode")[0]["pid"])
        with begun(cluster, **ENDLESS) as long, begun(cluster, max_tokens=100) as short:
            decode.suspend()  # so that the short one cannot end before the signal
            send(cluster.process.pid, number)
            until(lambda: not cluster.healthy())
            decode.resume()
            assert cluster.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
            *_, usage, done = short
            assert (json.loads(usage)["usage"]["completion_tokens"], done) == (100, "[DONE]")
            *_, last = (event for event in long if event != "[DONE]")
            assert json.loads(last)["error"]["code"] == "unavailable"
        status = cluster.process.wait()
        assert gone(processes)
        assert status == 0 or kind is ByMake
        assert "Traceback" not in cluster.log
        assert "restarting" not in cluster.log


@pytest.mark.chaos
def test_a_stream_survives_a_workers_death_in_the_grace_period(tiny):
    with Cluster("--grace-period", 200, model=tiny) as cluster, begun(cluster, max_tokens=3000) as events:
        decode = psutil.Process(cluster.members("decode")[0]["pid"])
        decode.suspend()
        cluster.process.terminate()
        cluster.wait_for("Stopping")
        decode.kill()
        *_, usage, _ = events
        assert json.loads(usage)["usage"]["completion_tokens"] == 3000
        assert cluster.process.wait() == 0


def test_a_second_ctrl_c_stops_at_once(tiny):
    with Cluster("--grace-period", 3600, model=tiny, command=["setsid", *CLEAVE]) as cluster:
        processes = psutil.Process(cluster.process.pid).children(recursive=True)
        with begun(cluster, **ENDLESS) as events:
            os.killpg(cluster.process.pid, signal.SIGINT)
            until(lambda: not cluster.healthy())
            until(lambda: os.killpg(cluster.process.pid, signal.SIGINT) or gone(processes), 30)
            with pytest.raises(httpx.TransportError):
                list(events)
        cluster.process.wait()
        assert "Traceback" not in cluster.log
