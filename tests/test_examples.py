"""Runs every script in examples/ as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
ONLINE = {
    "chat.py": "Paris",
    "structured_output.py": r"Review\(sentiment='\w+', recommended=(True|False)\)",
    "tool_call.py": r'get_weather \{"city": ?"(Paris|Tokyo)"\}',
    "grpc_client.py": "four, five, six",
}
OFFLINE = {
    "offline_batch.py": r"Paris.*\n(.*\n)*.*Tokyo",
    "offline_stream.py": "four, five, six",
    "logits_processor.py": r"^' four, five, six,'\n' four, five(?!,)",
}
THINKING = "reasoning_budget.py"  # run beside the other tests that need a thinking model
RAG = "langchain_rag.py"  # run by clients/test_rag.py, which installs LangChain


def run_example(name, cluster=None):
    addresses = {"CLEAVE_URL": cluster.url, "CLEAVE_GRPC_ADDRESS": cluster.grpc_address} if cluster else {}
    done = subprocess.run([sys.executable, EXAMPLES / name], env=os.environ | addresses, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_no_example_is_left_out():
    assert {path.name for path in EXAMPLES.glob("*.py")} == {*ONLINE, *OFFLINE, THINKING, RAG}


@pytest.mark.parametrize("name", ONLINE)
def test_an_example_for_a_cluster_runs(cluster, name):
    assert re.search(ONLINE[name], run_example(name, cluster))


@pytest.mark.parametrize("name", OFFLINE)
def test_an_offline_example_runs(name):
    assert re.search(OFFLINE[name], run_example(name))
