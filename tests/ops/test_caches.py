"""Compiled kernels and packed weights on disk."""

import errno
import gc
import os
import platform
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from cleave.errors import StartupError
from cleave.ops import sources
from cleave.ops.cache import make_once
from cleave.ops.cpu import library
from cleave.ops.cpu.targets import NEON, host_targets
from cleave.resources.backend import make_ops
from cleave.settings import Settings
from tests.checkpoints import tiny_checkpoint
from tests.models.running import Runner
from tests.ops.maths import normal

MATRIX = normal(0, 40, 40, dtype=bfloat16)


def values(ops, weight):
    return ops.tensors.to_numpy(ops.linear(ops.tensors.from_numpy(np.eye(40)), weight)).T


def never():
    raise AssertionError("The checkpoint was read again.")


def test_packed_weights_are_kept_by_model_name_and_form(cpu_ops):
    cpu_ops(key="a", quantization="wint4").load_matrix("w", lambda: MATRIX)
    for key, name, factor in (("a", "w", 1), ("b", "w", 2), ("a", "../w", 4)):
        cpu_ops(key=key).load_matrix(name, lambda factor=factor: MATRIX * factor)
        ops = cpu_ops(key=key)
        assert_array_equal(values(ops, ops.load_matrix(name, never)), MATRIX.astype(np.float32) * factor)


def flipped(content, at):
    content = bytearray(content)
    content[at] ^= 1
    return content


DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[:1000],
    "zeroed": lambda content: bytes(len(content)),
    "a weight's bit": lambda content: flipped(content, 1),
    "the shape's bit": lambda content: flipped(content, -32),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_packed_again(cpu_ops, cache_dir, damage):
    ops = cpu_ops()
    ops.load_matrix("w", lambda: MATRIX)
    (path,) = cache_dir.glob("weights/*/*.bin")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert_array_equal(values(ops, ops.load_matrix("w", lambda: MATRIX)), MATRIX.astype(np.float32))
    ops.load_matrix("w", never)


@pytest.mark.parametrize(("key", "name"), [("a", "v"), ("b", "w")])
def test_a_whole_file_in_anothers_place_is_packed_again(cpu_ops, cache_dir, key, name):
    ops = cpu_ops(key="a")
    ops.load_matrix("w", lambda: MATRIX)
    (path,) = cache_dir.glob("weights/*/*.bin")
    cpu_ops(key=key).load_matrix(name, lambda: MATRIX * 2)
    (other,) = set(cache_dir.glob("weights/*/*.bin")) - {path}
    other.replace(path)
    assert_array_equal(values(ops, ops.load_matrix("w", lambda: MATRIX)), MATRIX.astype(np.float32))


def test_weights_are_packed_again_by_other_model_code(cpu_ops, tmp_path, monkeypatch):
    cpu_ops(key="a").load_matrix("w", lambda: MATRIX)
    monkeypatch.setattr(sources, "PACKAGE", shutil.copytree(sources.PACKAGE, tmp_path / "cleave"))
    cpu_ops(key="a").load_matrix("w", never)
    (sources.PACKAGE / "models/vision/new.py").touch()
    ops = cpu_ops(key="a")
    assert_array_equal(values(ops, ops.load_matrix("w", lambda: MATRIX * 2)), MATRIX.astype(np.float32) * 2)


def test_the_least_recently_used_weights_leave_unless_a_worker_has_them(cpu_ops, cache_dir):
    def use(key, read=lambda: MATRIX):  # each packs to a little over 8 KiB
        ops = cpu_ops(key=key, max_cache_dir_bytes="26KiB")
        weight = ops.load_matrix("w", read)
        gc.collect()
        ops.finish_loading()
        return ops, weight

    ops, weight = use("running")
    use("first"), use("second")
    gc.collect()
    for age, folder in enumerate(sorted(cache_dir.glob("weights/*/"), key=os.path.getmtime)):
        os.utime(folder, (age, age))
    use("first", never)
    use("third")
    assert len(list(cache_dir.glob("weights/*/"))) == 3
    for key in ("running", "first", "third"):
        use(key, never)
    assert_array_equal(values(ops, weight), MATRIX.astype(np.float32))


def test_old_formats_and_drafts_are_evicted_and_other_peoples_files_are_not(cache_dir, tmp_path):
    files = [cache_dir / "weights" / name for name in (f"{'a' * 32}/old-own.bin", f"{'b' * 32}/draft", "mine/w.bin")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_bytes(bytes(4 << 20))
    Runner(tiny_checkpoint("llama", tmp_path), "tuned", cache_dir=cache_dir, max_cache_dir_bytes="4MiB")
    assert [file.exists() for file in files] == [False, False, True]


ON_A_SMALL_DISK = """
import os, pathlib, shutil, sys
import numpy as np
from cleave.errors import StartupError
from cleave.resources.backend import make_ops
from cleave.settings import Settings

disk, kernels = map(pathlib.Path, sys.argv[1:])
(disk / "kernels").symlink_to(kernels)

def start(key, rows):
    try:
        make_ops(Settings(cache_dir=disk), key, role="decode").load_matrix("w", lambda: np.ones((rows, 256), "f"))
        print("works")
    except StartupError as error:
        print(error.message)

(disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free))
start("a", 32)
(disk / "other").unlink()
start("a", 640), start("b", 640), start("c", 2048)
"""


def test_a_full_disk_gives_up_unused_weights_or_else_is_named(cache_dir, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = [*mounted, sys.executable, "-c", ON_A_SMALL_DISK, disk, cache_dir / "kernels"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    full = f"Cannot write to the cache folder {disk}: {os.strerror(errno.ENOSPC)}. Choose another with --cache-dir."
    assert lines == [full, "works", "works", full]


def test_a_failed_packing_leaves_no_file(cpu_ops, cache_dir):
    with pytest.raises(ValueError, match="Expert 1 has the shape"):
        cpu_ops().load_experts("w", 2, lambda index: MATRIX[index:])
    assert {path.name for path in cache_dir.glob("weights/*/*")} == {"lock", "users"}


def test_workers_that_start_together_make_a_file_once(tmp_path):
    """Threads stand in for the workers, so they keep clear of Paddle, which a worker loads from one thread only."""
    writes, together, content = [], threading.Barrier(4, timeout=60), bytes(4 << 20)

    def make(_):
        together.wait()
        return bytes(make_once(tmp_path / "file", lambda: writes.append(len(content)) or [content]))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(make, range(4))) == [content] * 4
    assert writes == [len(content)]


@pytest.mark.parametrize("quantization", [None, "wint4"])
def test_packing_makes_no_copy_of_the_matrix(cpu_ops, quantization):
    ops, matrix = cpu_ops(quantization=quantization), np.ones((12000, 1024), bfloat16)
    tracemalloc.start()
    ops.load_matrix("w", lambda: matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.nbytes / 2


def test_an_unusable_cache_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"Cannot write to the cache folder .*file.*--cache-dir"):
        make_ops(Settings(cache_dir=tmp_path / "file"), "model", role="decode")


def test_kernels_are_compiled_again_only_when_damaged(cache_dir, tmp_path, monkeypatch):
    target, compiled = host_targets()[0], []
    code = library.object_code(cache_dir, target)
    (kept,) = cache_dir.glob(f"kernels/{target.name}-*{sources.source_digest(*library.SOURCES)}*")
    (tmp_path / "kernels").mkdir()
    copy = shutil.copyfile(kept, tmp_path / "kernels" / kept.name)
    monkeypatch.setattr(library, "_compile", lambda target: compiled.append(target) or code)
    assert (library.object_code(tmp_path, target), len(compiled)) == (code, 0)
    copy.write_bytes(flipped(copy.read_bytes(), 1000))
    assert (library.object_code(tmp_path, target), len(compiled)) == (code, 1)


def test_a_change_to_any_kernel_source_changes_the_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PACKAGE", shutil.copytree(sources.PACKAGE, tmp_path / "cleave"))
    source = sources.PACKAGE / "ops/cpu"
    digests = [sources.source_digest(*library.SOURCES)]
    for path in (source / "instructions.py", source / "targets.py", *source.glob("kernels/*.py")):
        path.write_text(path.read_text() + "\n")
        digests.append(sources.source_digest(*library.SOURCES))
    assert len(set(digests)) == len(digests) > 5


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, every other test runs these kernels")
@pytest.mark.models
def test_the_neon_kernels_compile(cache_dir):
    code = library.object_code(cache_dir, NEON)
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", 183)  # EM_AARCH64
    assert b"numba_" not in code
