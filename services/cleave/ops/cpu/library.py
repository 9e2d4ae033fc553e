"""The compiled kernels: built once by a child process, kept on disk, and loaded without Numba."""

import ctypes
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

from llvmlite import binding as llvm

from cleave.errors import StartupError
from cleave.ops.cache import make_once
from cleave.ops.cpu.instructions import ENTRY
from cleave.ops.cpu.targets import Target
from cleave.ops.sources import source_digest

log = logging.getLogger(__name__)

Entry = Callable[[int, int, int, int], None]
# All that the compiled code is made from.
SOURCES = ("ops/cpu/instructions.py", "ops/cpu/targets.py", "ops/cpu/kernels/**/*.py")
COMPILER = f"{version('numba')}-{version('llvmlite')}"


def object_code(folder: Path, target: Target) -> bytes:
    name = f"{target.name}-{sys.platform}-{source_digest(*SOURCES)}-{COMPILER}.bin"
    return bytes(make_once(folder / "kernels" / name, lambda: [_compile(target)]))


def load_kernels(folder: Path, target: Target) -> Entry:
    """The kernels' entry point. A call to it releases the GIL."""
    return _link(object_code(folder, target))


def _compile(target: Target) -> bytes:
    log.info("Compiling the %s kernels; later starts reuse them.", target.name)
    # The whole is optimized once at the end, so Numba need not optimize each part.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", "cleave.ops.cpu.kernels.build", target.name]
    child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        log.debug("\n".join(lines))
        cause = lines[-1] if lines else f"exit status {child.returncode}"
        raise StartupError(f"The kernels did not compile ({cause}). Pass --ops reference to run without them.")
    return child.stdout


@cache
def _link(code: bytes) -> Entry:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    entry: Entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(engine.get_function_address(ENTRY))
    engine.detach()  # never unloaded: helper threads may be inside the code until the process ends
    return entry
