"""The prefill and the decode worker of a real cluster share its cores."""

import json
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path

import psutil
import pytest

from cleave.ops.cpu.cores import usable_cores
from tests.cluster.launch import until

CORES, _ = usable_cores()


def run_times(pid):
    return {task.name: int((task / "schedstat").read_text().split()[0]) for task in Path(f"/proc/{pid}/task").iterdir()}


@pytest.mark.skipif(CORES < 2 or not psutil.LINUX, reason="needs two cores, and Linux's counts for each thread")
def test_decode_gives_up_half_the_cores_only_while_a_prompt_runs(cluster):
    pids = [cluster.members(role)[0]["pid"] for role in ("decode", "prefill")]
    reply = {"model": cluster.model, "prompt": "One", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with cluster.http.stream("POST", "/v1/completions", json=reply) as stream:
        events = filter(None, stream.iter_lines())

        def threads_at_work():
            """Of each worker, over some tokens: those with a real part of the time that the busiest thread had."""
            before = [run_times(pid) for pid in pids]
            assert len(list(islice(events, 8))) == 8
            spent = [
                [time - old.get(task, 0) for task, time in run_times(pid).items()]
                for pid, old in zip(pids, before, strict=True)
            ]
            return [sum(time > max(map(max, spent)) / 5 for time in times) for times in spent]

        until(lambda: threads_at_work() == [CORES, 0])
        with closing(HTTPConnection(cluster.url.removeprefix("http://"))) as caller:  # it can send without waiting
            long = json.dumps(reply | {"prompt": list(range(1000, 5000))})
            caller.request("POST", "/v1/completions", long, {"Content-Type": "application/json"})
            until(lambda: threads_at_work() == [CORES - CORES // 2, CORES // 2])
        until(lambda: threads_at_work() == [CORES, 0])
    cluster.wait_idle()
