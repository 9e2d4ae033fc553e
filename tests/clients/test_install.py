"""Cleave installed as a package, away from its checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.launch import Cluster

pytestmark = pytest.mark.clients

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_cleave_answers(source, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*UV, "build", "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*UV, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    subprocess.run([*UV, "pip", "install", "--python", tmp_path / "venv", package], check=True)
    with Cluster(command=[tmp_path / "venv/bin/cleave"], cwd=tmp_path) as cluster:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = cluster.client.chat.completions.create(
            model=cluster.model, messages=question, temperature=0, max_tokens=12
        )
        assert "Paris" in reply.choices[0].message.content
        assert "<html" in cluster.http.get("/").text
