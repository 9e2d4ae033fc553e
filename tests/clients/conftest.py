"""Installs each client in an environment of its own, so that none becomes a dependency."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

UV = shutil.which("uv") or Path(__file__).parents[2] / ".tools" / "uv" / "bin" / "uv"


@pytest.fixture
def run(tmp_path):
    """Runs a program that is to talk to the cluster alone, and gives its output."""

    def run(*command, **variables):
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
        ended = subprocess.run(
            list(map(str, command)), cwd=tmp_path, env=os.environ | offline | variables, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stdout[-8000:] + ended.stderr[-8000:]
        return ended.stdout

    return run


@pytest.fixture
def install(tmp_path, run):
    """Gives the `bin` folder of a new environment with these packages."""
    folder = tmp_path / "environment"

    def install(*packages):
        # uv reads none of pip's settings, and a folder of wheels can spare it a CUDA build of torch.
        links = [flag for link in os.environ.get("PIP_FIND_LINKS", "").split() for flag in ("--find-links", link)]
        run(UV, "venv", "--no-project", "--python", sys.executable, folder)
        run(UV, "pip", "install", "--python", folder, *links, *packages)
        return folder / "bin"

    yield install
    shutil.rmtree(folder, ignore_errors=True)
