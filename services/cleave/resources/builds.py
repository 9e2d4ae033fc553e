"""Which tensor libraries are installed, for which CUDA, and whether Triton is. To import them would take seconds."""

import os
import runpy
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from cleave.errors import StartupError
from cleave.settings import Settings

# In the order of preference: the file in which each library's build describes itself, and the variable with its CUDA.
_VERSION_FILES = {"paddle": ("version/__init__.py", "cuda_version"), "torch": ("version.py", "cuda")}
_REMEDIES = {
    "paddle": "Run `make install`, or put paddlepaddle-gpu from Paddle's own index in its place",
    "torch": "Install Cleave's `torch` extra",
}
_TRITON = "3.6"  # as in pyproject.toml; torch may have brought another


@dataclass(frozen=True)
class Build:
    library: str
    cuda: tuple[int, int] | None  # None in a build for CPUs


def choose_build(settings: Settings, *, cuda: bool) -> Build:
    """The library that the settings ask for; with `cuda`, only a build for CUDA will do."""
    wanted = list(_VERSION_FILES) if settings.tensor_library == "auto" else [settings.tensor_library]
    builds = [_installed(library) for library in wanted]
    for build in builds:
        if build is not None and (build.cuda or not cuda):
            return build
    fault = "is not installed" if builds[0] is None else "is a build for CPUs"
    raise StartupError(f"The tensor library {wanted[0]} {fault}. {_REMEDIES[wanted[0]]}.")


def check_triton() -> None:
    version = next((found.version for found in distributions(name="triton")), None)
    if version is None or not version.startswith(f"{_TRITON}."):
        fault = "is not installed" if version is None else f"is needed, and {version} is installed"
        raise StartupError(f"Triton {_TRITON} {fault}. Run `make install`, or install Cleave's `gpu` extra.")


def interpreting() -> bool:
    """Whether host memory and Triton's interpreter play the GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def _installed(library: str) -> Build | None:
    spec = find_spec(library)
    if spec is None or spec.origin is None:
        return None
    file, variable = _VERSION_FILES[library]
    major, dot, rest = str(runpy.run_path(str(Path(spec.origin).parent / file))[variable]).partition(".")
    return Build(library, (int(major), int(rest.partition(".")[0])) if dot else None)
