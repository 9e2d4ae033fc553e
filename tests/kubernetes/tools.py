"""Helm and the Kubernetes servers, fetched from conda-forge into .tools/ when they are first needed."""

import functools
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/cleave"

_PACKAGES = {
    "kubernetes": ("kubernetes-helm>=4", "kubernetes-server>=1.30", "etcd"),
    "prometheus": ("prometheus",),
    "compose": ("docker-compose",),
    "actionlint": ("actionlint", "shellcheck"),
}


@functools.cache
def tool(name, group="kubernetes"):
    prefix = ROOT / ".tools" / group
    if not (prefix / "bin" / name).exists():
        conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        assert conda, f"{name} comes from conda-forge: install micromamba, or put the program in {prefix}/bin."
        create = [conda, "create", "-q", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, *_PACKAGES[group]], check=True)
    return prefix / "bin" / name
