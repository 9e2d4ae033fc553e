"""Which device workers get, and what is said of a GPU that cannot be used."""

import logging
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.machinery import PathFinder

import pytest

from cleave.checkpoint.source import open_checkpoint
from cleave.errors import StartupError
from cleave.resources import allotment, builds
from cleave.resources.inventory import Gpu, Inventory
from cleave.settings import Settings
from tests.checkpoints import tiny_checkpoint

GIB = 1 << 30


def gpu(index, *, total=80, free=None, capability=(9, 0)):
    return Gpu(index=index, name="X", capability=capability, total=total * GIB, free=(free or total - 1) * GIB)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """8 GiB of weights and 1 GiB of KV for a sequence; with a step and a context, a worker needs about 10.5 GiB."""
    folder = tiny_checkpoint("llama", tmp_path_factory.mktemp("tiny"))
    small = open_checkpoint(Settings(model=str(folder)), weights=True)
    config = replace(small.config, layers=32, heads=32, kv_heads=8, head_size=128, dtype="bfloat16")
    return replace(small, config=config, max_model_len=8192, weight_bytes=8 * GIB)


@pytest.fixture
def allot(model, monkeypatch, tmp_path):
    """On a host with these GPUs, and with packages that describe themselves as these builds do."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("cleave.resources.memory.memory_limit", lambda: 500 * GIB)

    def run(
        gpus, sizes=(1, 1), *, together=None, driver=(12, 4), paddle="'12.6'", torch=None, triton="3.6.0", **fields
    ):
        files = {
            "paddle/version/__init__.py": paddle and f"cuda_version = {paddle}",
            "torch/version.py": torch and f"cuda = {torch}",
            f"triton-{triton}.dist-info/METADATA": triton and f"Name: triton\nVersion: {triton}\n",
        }
        for name, text in files.items():
            if text:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)
                (tmp_path / name.split("/")[0] / "__init__.py").touch()
        inventory = Inventory(gpus=gpus, cuda=driver) if gpus else Inventory()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            patch.setattr(builds, "find_spec", PathFinder.find_spec)
            patch.setattr(allotment, "take_inventory", lambda _: inventory)
            return (
                allotment.allot_together(*together) if together else allotment.allot(Settings(**fields), model, sizes)
            )

    return run


def places(workers):
    return [(worker.gpu_ids, pytest.approx(worker.gpu_memory_utilization, abs=0.002)) for worker in workers]


def test_workers_spread_over_gpus_and_take_a_gpus_defaults(allot):
    workers = allot([gpu(0), gpu(1), gpu(2)], max_num_seqs=7)
    assert places(workers) == [((0,), 0.9), ((1,), 0.9)]
    assert {(w.device, w.max_num_seqs, w.max_num_batched_tokens) for w in workers} == {("gpu", 7, 4096)}


def test_a_step_on_cpus_has_time_for_a_chunk_of_vllms_size(allot):
    seconds = 8192 * 2 * 8e9 / 50e9  # 8 billion weights on a few cores
    assert allot([gpu(0)])[0].step_timeout < seconds < allot([])[0].step_timeout


def test_a_share_of_none_is_the_default(allot):
    assert places(allot([gpu(0, free=60)], gpu_memory_utilization=None)) == [((0,), 30 / 80)] * 2


def test_workers_on_one_gpu_divide_its_share(allot):
    assert places(allot([gpu(0)], gpu_memory_utilization=0.6)) == [((0,), 0.3)] * 2
    assert places(allot([gpu(0), gpu(1)], (1, 1, 1))) == [((0,), 0.45), ((1,), 0.9), ((0,), 0.45)]


def test_a_groups_ranks_get_a_gpu_each(allot):
    assert places(allot([gpu(index) for index in range(4)], (1, 2))) == [((2,), 0.9), ((0, 1), 0.9)]
    # On GPU 0, the lone rank needs 4 GiB more of weights and 0.5 more of KV than the group's.
    assert places(allot([gpu(0), gpu(1)], (2, 1))) == [((0, 1), (36 - 2.25) / 80), ((0,), (36 + 2.25) / 80)]


def wanted(checkpoint, name, sizes=(1,), **fields):
    own_share = "gpu_memory_utilization" in fields
    return allotment.WantedWorkers(Settings(model=name, **fields), checkpoint, sizes, own_share, f"{name}: ")


def test_models_divide_the_gpus_and_an_encoder_gets_only_what_it_needs(allot, model):
    encoder = replace(model, config=replace(model.config, causal=False, generates=False), weight_bytes=GIB)
    chat, embedder = allot([gpu(0), gpu(1)], together=[[wanted(model, "a", (1, 1)), wanted(encoder, "b")]])
    (((index,), share),) = [(worker.gpu_ids, worker.gpu_memory_utilization) for worker in embedder.workers]
    assert index == 0 and 2 < share * 80 < 3  # 1 GiB of weights, a context and a step
    assert places(chat.workers) == [((0,), 0.9 - share), ((1,), 0.9)]


def test_a_models_own_share_is_for_its_workers_and_the_others_get_the_rest(allot, model):
    models = [wanted(model, "a", (1, 1), gpu_memory_utilization=0.6), wanted(model, "b")]
    first, second = allot([gpu(0)], together=[models])
    assert places([*first.workers, *second.workers]) == [((0,), 0.3)] * 3
    greedy = [wanted(model, name, gpu_memory_utilization=0.6, device="gpu") for name in "ab"]
    with pytest.raises(StartupError, match=r"2 workers of a, b would share GPU 0 .* need 96.0 GiB"):
        allot([gpu(0)], together=[greedy])


def test_the_last_model_that_the_gpus_cannot_hold_runs_on_cpus(allot, model, caplog):
    models = allot([gpu(0, total=28)], together=[[wanted(model, name) for name in "abc"]])
    assert [each.workers[0].device for each in models] == ["gpu", "gpu", "cpu"]
    assert "c: Running on CPUs" in caplog.text


def test_a_new_version_gets_what_the_running_models_have_left(allot, model):
    first, second = allot([gpu(0)], together=[[wanted(model, "a"), wanted(model, "b")]])
    (again,) = allot([gpu(0, free=43)], together=[[wanted(model, "a")], [second]])
    assert places(again.workers) == places(first.workers) == [((0,), 0.45)]


def test_the_default_share_yields_to_what_else_is_on_the_gpu(allot):
    assert places(allot([gpu(0, free=60)])) == [((0,), 30 / 80)] * 2


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (gpu(0, free=2), "has 2.0 GiB free"),
        (gpu(0, capability=(7, 5)), "compute capability 7.5"),
        (gpu(0, total=24, capability=(8, 6)), "another architecture"),
        (Gpu(index=0, fault="busy."), "cannot be opened: busy"),
    ],
)
def test_a_gpu_that_is_left_out_is_named(allot, caplog, other, reason):
    assert places(allot([other, gpu(1)])) == [((1,), 0.45)] * 2
    (record,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert record.message.startswith("GPU 0") and reason in record.message


@pytest.mark.parametrize(
    ("host", "reason"),
    [
        ({"paddle": "'False'"}, "paddle is a build for CPUs"),
        ({"paddle": "'False'", "torch": "None"}, "paddle is a build for CPUs"),
        ({"tensor_library": "torch"}, "torch is not installed"),
        ({"paddle": "'False'", "torch": "'12.8'", "ops": "reference"}, "paddle is a build for CPUs"),
        ({"triton": None}, "Triton 3.6 is not installed"),
        ({"triton": "3.7.1"}, "3.7.1 is installed"),
        ({"paddle": "'13.0'"}, "runs CUDA 12.4, and 13.0 is needed"),
        ({"paddle": "'11.8'", "driver": (11, 8)}, "runs CUDA 11.8, and 12.0 is needed"),
        ({"quantization": "wint4"}, "wint4"),
        ({"gpus": [gpu(0, capability=(7, 0))], "triton": None}, "capability 7.0, and 8.0 is needed"),
        ({"gpus": [gpu(0, total=8)]}, "has room for 7.0 GiB"),
        ({"gpus": [gpu(0, total=16)]}, "2 workers would share GPU 0"),
        ({"gpus": [gpu(0, free=40)], "gpu_memory_utilization": 0.9}, "40.0 GiB free, and --gpu-memory-utilization"),
        ({"sizes": [2], "paddle": "'False'", "torch": "'12.8'"}, "not through torch"),
        ({"sizes": [2]}, "2 ranks needs as many GPUs, and 1 can be used"),
    ],
)
def test_an_unusable_gpu_is_a_warning_and_with_device_gpu_an_error(allot, caplog, host, reason):
    host = {"gpus": [gpu(0)]} | host
    assert {(worker.device, worker.max_num_batched_tokens) for worker in allot(**host)} == {("cpu", 256)}
    assert "Running on CPUs" in caplog.text and reason in caplog.text
    with pytest.raises(StartupError, match=reason):
        allot(**host, device="gpu")


@pytest.mark.parametrize(
    "host",
    [
        {"paddle": None, "torch": "'12.8'"},
        {"paddle": "'False'", "torch": "'12.8'"},
        {"ops": "reference", "triton": None},
    ],
)
def test_torch_will_do_and_the_reference_needs_no_triton(allot, host):
    assert allot([gpu(0)], **host)[0].device == "gpu"


def test_no_gpu_is_no_news_unless_one_was_asked_for(allot, caplog):
    assert allot([])[0].device == allot([gpu(0)], device="cpu", triton=None)[0].device == "cpu"
    assert "GPU" not in caplog.text
    with pytest.raises(StartupError, match="finds no NVIDIA GPU"):
        allot([], device="gpu")


def test_flags_without_effect_depend_on_the_device():
    given = Settings(threads=2, gpu_memory_utilization=0.5, enable_logprob=True, enable_expert_parallel=True)
    on_cpu, on_gpus = given.changed(device="cpu"), given.changed(device="gpu", tensor_parallel_size=2)
    assert set(given.without_effect(on_cpu)) == {"gpu_memory_utilization", "enable_logprob", "enable_expert_parallel"}
    assert set(given.without_effect(on_gpus)) == {"threads", "enable_logprob"}


DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { printf("a shim says hello"); return atoi(getenv("STATUS")); }
int cuGetErrorString(int status, char **text) { *text = status == 2 ? "out of memory" : "a mismatch"; return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return device ? 2 : 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "A100"); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? 8 : 0; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = 39UL << 30; *total = 40UL << 30; return 0; }
"""


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """The inventory from a stand-in for the driver, whose start gives this status."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("builds a stand-in for the driver")
    library = tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr("cleave.resources.inventory._DRIVER", str(library))

    def take(status, wanted=(), visible=""):
        monkeypatch.setenv("STATUS", str(status))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return allotment.take_inventory(wanted)

    return take


def test_the_inventory_is_the_drivers_answer(answer):
    found = answer(0)
    assert found.cuda == (12, 4)
    assert found.gpus[0] == Gpu(index=0, name="A100", capability=(8, 0), free=39 * GIB, total=40 * GIB)
    assert "out of memory" in found.gpus[1].fault
    assert answer(100) == answer(100, visible="-1") == Inventory()
    assert "a mismatch (error 803)" in answer(803).fault


def test_gpus_that_are_named_wrongly_are_not_passed_over_in_silence(answer):
    assert "CUDA_VISIBLE_DEVICES='7'" in answer(100, visible="7").fault
    assert "CUDA_VISIBLE_DEVICES='0,0'" in answer(101, visible="0,0").fault
    beyond = answer(0, wanted=[2, 1 << 32]).gpus  # as a C int, the second would be GPU 0
    assert [each.fault for each in beyond] == ["--gpu-ids counts from 0, and this process sees 2"] * 2
