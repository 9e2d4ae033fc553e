"""Histograms, the stopwatch, the liveness probe and log lines, without a cluster."""

import asyncio
import json
import logging
import re
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from cleave.errors import StartupError
from cleave.settings import SERVICES
from cleave.telemetry.latency import Latency, Window, percentile
from cleave.telemetry.logs import JsonFormatter
from cleave.telemetry.metrics import REGISTRIES, OwnLoad
from cleave.telemetry.probes import Vitals, serve_probes
from cleave.telemetry.stopwatch import Stopwatch
from cleave.telemetry.tracing import export_traces
from cleave.telemetry.traffic import traffic_of
from cleave.v1.cluster_pb2 import Member
from cleave.v1.job_pb2 import Timing
from tests.cluster.launch import free_port, until


@pytest.mark.parametrize("median", [0.015, 0.4, 20])
def test_percentiles_are_close_to_the_exact_ones(median):
    latency, values = Latency(), median * np.random.RandomState(0).lognormal(0, 0.7, 5000)
    for value in values:
        latency.observe(value)
    for percent in (50, 90):
        assert percentile(latency.counts, percent) == pytest.approx(np.percentile(values, percent), rel=0.03)


def test_buckets_are_cumulative_and_include_their_bound():
    latency = Latency()
    for value in (0, 0.25, 0.26, 1e6):
        latency.observe(value)
    buckets = dict(latency.buckets())
    assert [buckets[bound] for bound in ("0.001", "0.1", "0.25", "0.5", "500.0", "+Inf")] == [1, 1, 2, 3, 3, 4]
    assert percentile(latency.counts, 90) == 750


def test_a_window_forgets_after_half_a_minute():
    now, latency = 0, Latency()
    window, seen = Window(latency, clock=lambda: now), {}
    latency.observe(1)
    for now in range(1, 40):
        seen[now] = percentile(window.recent(), 100)
    assert (seen[1], seen[30], seen[31]) == (1, 1, 0)


def test_the_stopwatch_counts_both_workers_queues_and_only_unhidden_transfer():
    now = 10
    stopwatch = Stopwatch(lambda: now)
    now = 12
    stopwatch.admitted()
    now = 20
    stopwatch.admitted()
    stopwatch.fetched(12, Timing(queue=3, prefill=4))
    now = 20.5
    assert stopwatch.read() == Timing(queue=2 + 3, prefill=4 + 0.5, transfer=1)


async def test_a_stuck_event_loop_fails_the_liveness_probe_until_it_moves():
    vitals, port = Vitals(tick=0.05), free_port()
    with serve_probes("gateway", "127.0.0.1", port, vitals), httpx.Client(base_url=f"http://127.0.0.1:{port}") as http:

        def probes():
            return http.get("/live").status_code, http.head("/health?verbose").status_code

        assert probes() == (200, 503)
        assert http.get("/v1/models").status_code == 404
        with vitals.serving(lambda: True):
            until(lambda: probes() == (503, 503))  # blocks the loop
            await asyncio.to_thread(until, lambda: probes() == (200, 200))
        assert probes() == (200, 503)


@pytest.mark.parametrize("endpoint", ["collector:4318", "grpc://collector", "http://", "http://collector:port"])
def test_a_collector_that_is_no_http_url_is_refused(endpoint):
    with pytest.raises(StartupError, match="--otlp-traces-endpoint"), export_traces("gateway", endpoint):
        pass


def test_a_record_with_line_breaks_and_a_traceback_is_one_json_line():
    try:
        raise ValueError("broken")
    except ValueError:
        fields = {"msg": "%s", "args": ('a\n"b"\udc80',), "exc_info": sys.exc_info(), "request_id": "r1"}
    line = JsonFormatter("decode").format(logging.makeLogRecord(fields | {"levelname": "ERROR", "created": 0}))
    record = json.loads(line.encode())
    assert "\n" not in line
    assert record["exception"].endswith("ValueError: broken")
    expected = {
        "time": "1970-01-01T00:00:00.000+00:00",
        "level": "error",
        "message": 'a\n"b"\udc80',
        "request_id": "r1",
    }
    assert expected.items() <= record.items()


def test_the_manual_lists_exactly_the_metrics_that_exist():
    traffic_of("a-model")
    load = {"hit_tokens": {"pool": 0}, "fetched_bytes": {"peer": 0}, "computed_tokens": {"miss": 0}}
    families = [
        family
        for role in SERVICES
        for each in (REGISTRIES[role], OwnLoad(Member(role=role, load=load)))
        for family in each.collect()
    ]
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    rows = re.findall(r"^\| (`cleave_.*?) \|", (Path(__file__).parents[2] / "docs/observability.md").read_text(), re.M)
    assert set(re.findall(r"cleave_\w+", " ".join(rows))) == {name for name in names if name.startswith("cleave_")}
