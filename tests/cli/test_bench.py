"""`cleave bench`"""

import json

import pytest
from click.testing import CliRunner
from PIL import Image

from cleave.bench.client import Trace
from cleave.bench.figures import Targets, summarize
from cleave.bench.workloads import Arrival
from cleave.cli.bench import command
from tests.cluster.launch import free_port


def test_figures_match_a_worked_example():
    stream, prompt = Arrival(0, 1, 3), Arrival(1, 1, 2, watched=False)
    traces = [
        Trace(stream, sent=0, chunks=[1, 1.5, 3], tokens=3),
        Trace(stream, sent=0, chunks=[0.5, 0.75, 1], tokens=3),
        Trace(prompt, sent=1, chunks=[5, 8], tokens=2),
        Trace(stream, sent=0, chunks=[0.1, 99], tokens=2, error="cut"),
    ]
    figures = summarize(traces, Targets(ttft=1, per_token=0.5))
    assert (figures.requests, figures.failed, figures.total_time, figures.tokens_per_second) == (4, 1, 8, 1)
    assert (figures.first_token_median, figures.first_token_p99) == (1, 4)
    assert (figures.gap_median, figures.gap_longest, figures.goodput) == (0.25, 1.5, 1 / 8)


def test_a_run_gives_a_table_json_and_a_plot(cluster, tmp_path):
    shape = ["--rate", "50", "--requests", "3", "--prompt-tokens", "8", "--new-tokens", "5"]
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    result = CliRunner().invoke(command, ["poisson", "--url", f"{cluster.url}/v1", *shape, *files])
    assert "goodput" in result.stdout, result.output
    figures = json.loads((tmp_path / "out.json").read_text())["poisson"]
    assert (figures["requests"], figures["failed"]) == (3, 0)
    assert figures["tokens_per_second"] * figures["total_time"] == pytest.approx(15)
    assert Image.open(tmp_path / "out.png").format == "PNG"


def test_a_server_that_is_absent_or_refuses_is_one_line(cluster):
    absent = CliRunner().invoke(command, ["--url", f"http://127.0.0.1:{free_port()}"])
    assert (absent.exit_code, "Cannot list the models" in absent.output) == (1, True)
    refused = CliRunner().invoke(command, ["--url", cluster.url, "--model", "other"])
    assert (refused.exit_code, "HTTP 404" in refused.output) == (1, True)
