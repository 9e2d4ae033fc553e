"""Which tensor libraries are installed, and for which CUDA. Importing one to ask would take seconds."""

import runpy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from cleave.errors import StartupError
from cleave.settings import Settings

# In the order of preference: the file in which each library's build describes itself, and the variable with its CUDA.
_VERSION_FILES = {"paddle": ("version/__init__.py", "cuda_version"), "torch": ("version.py", "cuda")}
_REMEDIES = {"paddle": "`make install` puts paddlepaddle-gpu in place", "torch": "Install Cleave's `torch` extra"}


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


def _installed(library: str) -> Build | None:
    spec = find_spec(library)
    if spec is None or spec.origin is None:
        return None
    file, variable = _VERSION_FILES[library]
    major, dot, rest = str(runpy.run_path(str(Path(spec.origin).parent / file))[variable]).partition(".")
    return Build(library, (int(major), int(rest.partition(".")[0])) if dot else None)
