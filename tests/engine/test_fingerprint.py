"""What a worker's fingerprint covers."""

import ast
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions

import pytest

from cleave.checkpoint.source import open_checkpoint
from cleave.engine.fingerprint import CARRIERS, LIBRARIES, sampling_suffix, worker_fingerprint
from cleave.engine.sampling.processors import load_processors
from cleave.ops.sources import PACKAGE
from cleave.settings import Settings
from tests.checkpoints import tiny_checkpoint
from tests.vision_checkpoints import tiny_vision_checkpoint

PROGRAM = """
import sys
from cleave.checkpoint.source import open_checkpoint
from cleave.engine.fingerprint import worker_fingerprint
from cleave.settings import Settings

settings = Settings(model=sys.argv[1])
print(worker_fingerprint(settings, open_checkpoint(settings, weights=True), "variant"))
"""
IN_A_VARIANT = {"llvmlite", "numba", "paddle", "triton"}
COMPUTE_NO_RESULT = {
    "cryptography",
    "nixl_cu12",
    "aiohttp",
    "google",
    "grpc",
    "httpx",
    "huggingface_hub",
    "psutil",
    "pydantic",
    "rich",
    "torch",
}
COMPUTE_NO_RESULT |= {"cleave", "orjson", "typing_extensions", "xxhash", "zmq"}


def fingerprint(folder, variant="variant", **flags):
    settings = Settings(model=str(folder), **flags)
    return worker_fingerprint(settings, open_checkpoint(settings, weights=True), variant)


def test_code_and_libraries_count_wherever_they_are_installed(tmp_path):
    site, model = tmp_path / "site", tiny_checkpoint("llama", tmp_path)
    shutil.copytree(PACKAGE, site / "cleave")

    def after_adding(name, text="# changed\n"):
        (site / name).parent.mkdir(exist_ok=True)
        with (site / name).open("a") as file:
            file.write(text)
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, "-c", PROGRAM, model], env=environment, text=True).strip()

    seen = [after_adding("cleave/protocol/limits.py")]
    assert seen == [fingerprint(model)]
    seen += map(after_adding, ["cleave/models/llama.py", "cleave/engine/sampling/draw.py", "cleave/new/file.py"])
    seen.append(after_adding("llguidance-9.dist-info/METADATA", "Name: llguidance\nVersion: 9\n"))
    assert len(set(seen)) == len(seen)


def test_every_library_is_counted_or_known_to_compute_no_result():
    imported = set()
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] not in CARRIERS:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module.partition(".")[0])
    rest, owners = imported - sys.stdlib_module_names - IN_A_VARIANT - COMPUTE_NO_RESULT, packages_distributions()
    assert {owners[name][0].lower().replace("_", "-") for name in rest} == set(LIBRARIES)


@pytest.mark.parametrize("flags", [{"quantization": "wint8"}, {"block_size": 32}, {"variant": "other"}])
def test_settings_that_change_a_bit_count(flags, tmp_path):
    folder = tiny_checkpoint("llama", tmp_path)
    assert fingerprint(folder, **flags) != fingerprint(folder) == fingerprint(folder, threads=1, max_num_seqs=3)


def test_how_images_are_normalized_counts(tmp_path):
    file = tiny_vision_checkpoint("smolvlm", tmp_path) / "preprocessor_config.json"
    before = fingerprint(tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0.1, 0.2, 0.3]}))
    assert fingerprint(tmp_path) != before


def test_decodes_own_settings_and_its_processors_code_make_a_suffix(tmp_path, monkeypatch):
    source = "from cleave import LogitsProcessor\nclass Mine(LogitsProcessor):\n    def apply(self, row): row[0] = "
    (tmp_path / "mine.py").write_text(source + "1")
    monkeypatch.syspath_prepend(tmp_path)
    processors = load_processors(["mine:Mine"])
    suffixes = [sampling_suffix(False, []), sampling_suffix(True, processors)]
    (tmp_path / "mine.py").write_text(source + "2")
    suffixes.append(sampling_suffix(True, processors))
    assert sampling_suffix(True, []) == "" and len(set(suffixes) - {""}) == 3
