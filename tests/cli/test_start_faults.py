"""Faults of the host at start-up: each ends in one line, or does no harm."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cleave.cli.stall import Stall
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE, Cluster, Process, Redis, until


@pytest.fixture
def tiny(tmp_path):
    return tiny_checkpoint("llama", tmp_path / "tiny")


def last_words(process):
    assert process.process.wait(300) == 1
    assert "Traceback" not in process.log
    assert "hunter2" not in process.log
    assert process.log.count("Error: ") == 1
    return process.log.splitlines()[-1]


@pytest.mark.parametrize("command", ["serve", "gateway", "decode"])
def test_a_redis_user_without_channels_is_one_line(tiny, command):
    with Redis("--user", "app", "on", ">hunter2", "~*", "+@all") as redis:
        env = {"CLEAVE_REDIS_URL": redis.url.replace("//", "//app:hunter2@"), "CLEAVE_MODEL": str(tiny)}
        with Process([*CLEAVE, command], env | {"CLEAVE_PORT": "0"}) as process:
            assert "&cleave:*" in last_words(process)


@pytest.mark.parametrize("command", ["serve", "gateway"])
def test_too_few_open_files_is_one_line(command):
    with Process(["prlimit", "--nofile=32", *CLEAVE, command]) as process:
        assert "ulimit -n" in last_words(process)


@pytest.mark.chaos
def test_a_model_of_more_matrices_than_open_files_is_one_line_or_works(tmp_path):
    deep = tiny_checkpoint("llama", tmp_path / "deep", num_hidden_layers=80)
    with Process(["prlimit", "--nofile=256", *CLEAVE, "serve", deep, "--port", 0]) as process:
        if process.wait_for("is ready|Error: ")[0] != "is ready":
            assert "ulimit -n" in last_words(process)


@pytest.mark.chaos
@pytest.mark.parametrize(
    "prefix", [["env", "HOME=/dev/null"], ["env", "-u", "HOME", "unshare", "--map-user=54321"]], ids=["file", "no user"]
)
def test_it_serves_without_a_home(tiny, tmp_path_factory, prefix):
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("This host allows no user namespaces.")
    scratch, cwd = tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("cwd")
    with Cluster(model=tiny, env={"TMPDIR": str(scratch)}, cwd=cwd, command=[*prefix, *CLEAVE]) as cluster:
        assert cluster.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2}).status_code == 200
        assert f"so {scratch}/cleave-home-" in cluster.log
    assert list(cwd.iterdir()) == []


def test_a_spare_home_that_others_can_write_is_refused(tmp_path):
    (spare := tmp_path / f"cleave-home-{os.getuid()}").mkdir()
    spare.chmod(0o777)
    with Process([*CLEAVE, "serve"], {"HOME": "/dev/null", "TMPDIR": str(tmp_path)}) as process:
        assert "is not private" in last_words(process)


@pytest.mark.chaos
def test_a_worker_stopped_in_its_first_start_is_one_line(tiny):
    with Process([*CLEAVE, "serve", tiny, "--port", 0]) as process:
        launcher = psutil.Process(process.process.pid)
        (decode,) = until(lambda: [child for child in launcher.children() if "decode" in child.cmdline()])
        decode.suspend()
        assert last_words(process) == f"Error: The decode (pid {decode.pid}) did not start: it froze, and was killed."
        assert not decode.is_running()


@pytest.mark.chaos
def test_a_worker_that_hangs_in_its_first_start_is_one_line(tiny, tmp_path):
    (tmp_path / "hangs.py").write_text("import threading\nthreading.Event().wait()\n")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "CLEAVE_LOGITS_PROCESSORS": "hangs:Never"}
    with (
        Redis() as redis,
        Process([*CLEAVE, "serve", tiny, "--port", 0], env) as served,
        Process([*CLEAVE, "decode", tiny, "--redis-url", redis.url], env) as by_hand,
    ):
        for process in (served, by_hand):
            assert "did not start: it hung" in last_words(process)


LOCKED = "import fcntl, sys; fcntl.flock(file := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print('in', flush=True)\n"


@pytest.mark.parametrize(
    ("work", "hangs"),
    [
        ("while True: file.seek(0); file.write('x' * 99999); file.truncate(0)", False),
        ("import signal; signal.pause()", True),
    ],
)
def test_waiting_for_a_lock_is_a_hang_only_if_its_holder_hangs(tmp_path, work, hangs):
    with Process([sys.executable, "-c", LOCKED + work, tmp_path / "lock"]) as holder:
        holder.wait_for("in")
        with Process([sys.executable, "-c", LOCKED, tmp_path / "lock"]) as waiter:
            pid = waiter.process.pid
            until(lambda: f"WRITE {pid} " in Path("/proc/locks").read_text())
            stall, watched, verdicts = Stall(pid, patience=5), psutil.Process(holder.process.pid), []
            for _ in range(2):
                written = watched.io_counters().write_chars
                until(lambda: hangs or watched.io_counters().write_chars > written + (2 << 20))  # noqa: B023
                verdicts += [stall.look() for _ in range(5)]
            assert any(verdicts) == hangs
