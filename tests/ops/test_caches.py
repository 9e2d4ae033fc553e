"""Compiled kernels and packed weights on disk."""

import platform
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from cleave.errors import StartupError
from cleave.ops.choose import make_ops
from cleave.ops.tuned import library
from cleave.ops.tuned.cache import make_once
from cleave.ops.tuned.targets import NEON, host_targets
from cleave.settings import Settings
from tests.ops.maths import normal

MATRIX = normal(0, 40, 40, dtype=bfloat16)


def values(ops, weight):
    return ops.tensors.to_numpy(ops.linear(ops.tensors.from_numpy(np.eye(40)), weight)).T


def never():
    raise AssertionError("The checkpoint was read again.")


def test_packed_weights_are_kept_by_model_name_and_form(tuned):
    tuned(key="a", quantization="wint4").load_matrix("w", lambda: MATRIX)
    for key, name, factor in (("a", "w", 1), ("b", "w", 2), ("a", "../w", 4)):
        tuned(key=key).load_matrix(name, lambda factor=factor: MATRIX * factor)
        ops = tuned(key=key)
        assert_array_equal(values(ops, ops.load_matrix(name, never)), MATRIX.astype(np.float32) * factor)


@pytest.mark.parametrize("size", [0, 10, 64, 1000])
def test_a_truncated_file_is_packed_again(tuned, cache_dir, size):
    ops = tuned()
    ops.load_matrix("w", lambda: MATRIX)
    (path,) = cache_dir.glob("weights/*/*.bin")
    path.write_bytes(path.read_bytes()[:size])
    assert_array_equal(values(ops, ops.load_matrix("w", lambda: MATRIX)), MATRIX.astype(np.float32))


def test_a_failed_packing_leaves_no_file(tuned, cache_dir):
    with pytest.raises(ValueError, match="Expert 1 has the shape"):
        tuned().load_experts("w", 2, lambda index: MATRIX[index:])
    assert [path.name for path in cache_dir.glob("weights/*/*")] == ["lock"]


def test_workers_that_start_together_make_a_file_once(tmp_path):
    """Threads stand in for the workers, so they keep clear of Paddle, which a worker loads from one thread only."""
    writes, together, content = [], threading.Barrier(4, timeout=60), bytes(4 << 20)

    def make(_):
        together.wait()
        make_once(tmp_path / "file", Path.exists, lambda draft: writes.append(draft.write_bytes(content)))
        return (tmp_path / "file").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(make, range(4))) == [content] * 4
    assert writes == [len(content)]


@pytest.mark.parametrize("quantization", [None, "wint4"])
def test_packing_makes_no_copy_of_the_matrix(tuned, quantization):
    ops, matrix = tuned(quantization=quantization), np.ones((12000, 1024), bfloat16)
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
    (kept,) = cache_dir.glob(f"kernels/{target.name}-*{library.source_digest()}*")
    (tmp_path / "kernels").mkdir()
    copy = shutil.copyfile(kept, tmp_path / "kernels" / kept.name)
    monkeypatch.setattr(library, "_compile", lambda _, draft: compiled.append(shutil.copyfile(kept, draft)))
    assert (library.object_code(tmp_path, target), len(compiled)) == (code, 0)
    copy.write_bytes(copy.read_bytes()[:-100])
    assert (library.object_code(tmp_path, target), len(compiled)) == (code, 1)


def test_a_change_to_any_kernel_source_changes_the_digest(tmp_path, monkeypatch):
    source = shutil.copytree(library.SOURCE, tmp_path / "tuned")
    monkeypatch.setattr(library, "SOURCE", source)
    digests = [library.source_digest.__wrapped__()]
    for path in (source / "instructions.py", source / "targets.py", *source.glob("kernels/*.py")):
        path.write_text(path.read_text() + "\n")
        digests.append(library.source_digest.__wrapped__())
    assert len(set(digests)) == len(digests) > 5


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, every other test runs these kernels")
@pytest.mark.models
def test_the_neon_kernels_compile(cache_dir):
    code = library.object_code(cache_dir, NEON)
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", 183)  # EM_AARCH64
    assert b"numba_" not in code
