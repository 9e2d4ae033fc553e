"""`make install` on hosts with GPUs: the real Makefile and uv, with a stand-in for nvidia-smi and for each index."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = """
[project]
name = "served"
version = "1"
requires-python = ">=3.11"
dependencies = ["paddlepaddle"]
optional-dependencies = {gpu = ["triton"]}
"""
SMI = """#!/bin/sh
[ -n "$CUDA" ] || { echo "Failed to initialize NVML: Driver/library version mismatch"; exit 18; }
if [ $# = 0 ]; then
    echo "| NVIDIA-SMI 550.54.15       Driver Version: 550.54.15       CUDA Version: $CUDA     |"
else
    printf '%s\\n' $CAPABILITIES
fi
"""

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="no GPU builds")


def publish(index, name, version, module, build=""):
    stem, folder = f"{name.replace('-', '_')}-{version}", index / name
    files = {
        f"{module}/__init__.py": build and f"build = {build!r}",
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{stem}.dist-info/RECORD"])
    folder.mkdir(parents=True)
    with zipfile.ZipFile(wheel := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    (folder / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')


class Host:
    def __init__(self, folder):
        self.folder = folder / "project"
        shutil.copytree(ROOT / ".ci", self.folder / ".ci")
        shutil.copy(ROOT / "Makefile", self.folder)
        (self.folder / "pyproject.toml").write_text(PROJECT)
        publish(folder / "pypi", "paddlepaddle", "3.3.1", "paddle", "cpu")
        publish(folder / "pypi", "paddlepaddle-gpu", "2.6.2", "paddle", "too old")
        publish(folder / "pypi", "triton", "3.6.0", "triton")
        for build in ("cu126", "cu130"):
            publish(folder / "paddle" / build, "paddlepaddle-gpu", "3.3.1", "paddle", build)
        (folder / "nvidia-smi").write_text(SMI)
        (folder / "nvidia-smi").chmod(0o755)
        (folder / "redis-server").touch(0o755)
        self.env = {
            "PATH": os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "UV_DEFAULT_INDEX": (folder / "pypi").as_uri(),
            "PADDLE_INDEX": (folder / "paddle").as_uri(),
            "UV_CACHE_DIR": str(folder / "cache"),
            "UV_NO_CONFIG": "1",
            "UV_PYTHON": sys.executable,
            "CAPABILITIES": "9.0",
        }

    def run(self, *command, **env):
        result = subprocess.run(command, cwd=self.folder, env=self.env | env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    def install(self, *arguments, **env):
        """The build that Python then imports, and the packages."""
        self.said = self.run("make", "install", *arguments, **env).stderr
        packages = self.folder.glob(".venv/lib/*/site-packages/*.dist-info")
        build = self.run(".venv/bin/python", "-Bc", "import paddle; print(paddle.build)").stdout.strip()
        return build, sorted(package.name.partition("-")[0] for package in packages)


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.mark.parametrize(
    ("cuda", "capabilities", "build", "said"),
    [
        ("13.1", "9.0", "cu130", ""),
        ("12.9", "8.0", "cu129", ""),
        ("12.8", "12.0", "cu129", ""),
        ("12.2", "8.6 6.1", "cu126", ""),
        ("12.4", "7.5", "cpu", "compute capability 8.0"),
        ("11.8", "8.0", "cpu", "too old"),
        ("", "", "cpu", "no working driver"),
    ],
)
def test_the_build_suits_the_driver_and_the_gpus(host, cuda, capabilities, build, said):
    result = host.run("sh", ".ci/paddle-build", CUDA=cuda, CAPABILITIES=capabilities)
    assert result.stdout == f"{build}\n"
    assert said in result.stderr and bool(said) == bool(result.stderr)


def test_the_gpu_build_replaces_the_cpu_build_and_stays(host):
    host.run("uv", "lock")
    on_gpu = ["paddlepaddle_gpu", "triton"]
    assert host.install("PADDLE_BUILD=cpu", CUDA="12.6") == ("cpu", ["paddlepaddle"])
    assert host.install(CUDA="12.6") == ("cu126", on_gpu)
    # After a change to the project, with the index gone; and with a driver that waits for a reboot.
    assert host.install("-B", CUDA="12.6", PADDLE_INDEX=(host.folder / "gone").as_uri()) == ("cu126", on_gpu)
    assert host.install("-B", CUDA="") == ("cu126", on_gpu)
    assert host.install(CUDA="13.0") == ("cu130", on_gpu)
    host.run("uv", "sync", "--inexact")  # puts the CPU build over it
    assert host.install("-B", CUDA="13.0") == ("cu130", on_gpu)
    assert host.install("PADDLE_BUILD=cpu", CUDA="13.0") == ("cpu", ["paddlepaddle", "triton"])


def test_an_index_out_of_reach_leaves_a_working_server_and_is_tried_again(host):
    host.run("uv", "lock")
    assert host.install(CUDA="12.6", PADDLE_INDEX=(host.folder / "gone").as_uri())[0] == "cpu"
    assert "paddlepaddle-gpu could not be installed" in host.said
    assert host.install(CUDA="12.6")[0] == "cu126"
