"""The size of KV pools, and the refusal of models that cannot fit."""

import re
from dataclasses import replace

import psutil
import pytest

from cleave.checkpoint.source import open_checkpoint
from cleave.errors import StartupError
from cleave.ops.base import KVLayout
from cleave.resources import memory
from cleave.settings import Settings
from tests.checkpoints import decoder_tensors, save_tensors, tiny_checkpoint, tiny_config

GIB = 1 << 30
BLOCK = KVLayout.uniform(layers=32, kv_heads=8, head_size=128, block_size=16).block_bytes  # 2 MiB


@pytest.fixture
def large(tmp_path, monkeypatch):
    """The numbers of Llama 3.1 8B, on a machine of 32 GiB."""
    monkeypatch.setattr(memory, "memory_limit", lambda: 32 * GIB)
    small = open_checkpoint(Settings(model=str(tiny_checkpoint("llama", tmp_path))), weights=True)
    config = replace(small.config, layers=32, kv_heads=8, head_size=128)
    return replace(small, config=config, max_model_len=131_072, weight_bytes=15 * GIB)


@pytest.mark.parametrize(
    ("length", "expected"),
    [(131_072, 16 * GIB), (20_001, 1251 * BLOCK), (4096, 2 * GIB), (32, 64 * 2 * BLOCK)],
)
def test_default_pool_holds_one_sequence_and_otherwise_stays_small(large, length, expected):
    assert memory.kv_pool_bytes(replace(large, max_model_len=length), Settings()) == expected


def test_given_pool_is_whole_blocks_and_must_hold_one_sequence(large):
    settings = Settings(kv_cache_memory_bytes=GIB + 5)
    assert memory.kv_pool_bytes(replace(large, max_model_len=8192), settings) == GIB
    with pytest.raises(StartupError, match=r"holds 8,192 tokens.* 131,072 needs 16.0 GiB.* --max-model-len 8192"):
        memory.kv_pool_bytes(large, settings)


def test_refusal_gives_the_numbers_and_a_length_that_fits(large):
    with pytest.raises(StartupError, match=r"needs 48.0 GiB \(15.0 GiB of weights.* allows 32.0 GiB") as caught:
        memory.check_fit(large, [Settings()] * 2)
    length = int(re.search(r"--max-model-len (\d+)", caught.value.message)[1])
    assert length == 65_536
    memory.check_fit(replace(large, max_model_len=length), [Settings()] * 2)


def test_models_that_fit_alone_are_refused_together_each_with_its_numbers(large):
    models = [memory.ModelWorkers(replace(large, max_model_len=8192), [Settings(model=name)]) for name in "ab"]
    memory.fit_together(models[:1])
    with pytest.raises(StartupError, match=r"need 33.0 GiB \(a 16.5 GiB, .*; b 16.5 GiB, .* allows 32.0 GiB"):
        memory.fit_together(models)


def test_the_default_pools_of_many_models_shrink_to_fit(large):
    small = replace(large, max_model_len=4096, weight_bytes=5 * GIB)
    models = [memory.ModelWorkers(small, [Settings(model=name)] * 2) for name in "abcd"]
    assert sum(model.total_bytes for model in models) == pytest.approx(40 * GIB, rel=0.01)
    # 28 GiB with one sequence in each pool, and half of the other 4.
    assert sum(model.total_bytes for model in memory.fit_together(models)) == pytest.approx(30 * GIB, rel=0.01)


def test_pool_that_is_too_large_is_blamed_and_not_the_length(large):
    with pytest.raises(StartupError, match=rf"fits with --kv-cache-memory-bytes {8 * GIB} "):
        memory.check_fit(replace(large, max_model_len=4096), [Settings(kv_cache_memory_bytes="20GiB")] * 2)


def test_reference_ops_count_float32_weights_for_each_worker(large):
    with pytest.raises(StartupError, match=r"60.0 GiB of weights.* smaller model"):
        memory.check_fit(replace(large, max_model_len=4096), [Settings(ops="reference")] * 2)


def test_workers_on_gpus_keep_neither_weights_nor_pools_in_the_hosts_memory(large):
    huge = replace(large, weight_bytes=140 * GIB)
    memory.check_fit(huge, [Settings(device="gpu", tensor_parallel_size=4)] * 2)
    with pytest.raises(StartupError, match=r"needs 36.0 GiB \(0 B"):  # 72 processes
        memory.check_fit(huge, [Settings(device="gpu", tensor_parallel_size=8)] * 9)


def test_each_gpu_workers_host_tier_must_fit(large):
    worker = Settings(device="gpu", kv_host_bytes=memory.memory_limit() * 2 // 3)
    memory.check_fit(large, [worker])
    with pytest.raises(StartupError, match="Lower --kv-host-bytes"):
        memory.check_fit(large, [worker] * 2)


def test_each_size_of_group_packs_weights_of_its_own(large):
    sizes = [Settings(tensor_parallel_size=size) for size in (2, 1)]
    memory.check_fit(replace(large, max_model_len=4096), sizes[:1] * 2)
    with pytest.raises(StartupError, match=r"30.0 GiB of weights"):
        memory.check_fit(replace(large, max_model_len=4096), sizes)


def test_a_tied_head_counts_only_when_it_differs_or_is_split(tmp_path):
    tensors = decoder_tensors(tiny_config("qwen3"))
    table = tensors["model.embed_tokens.weight"]

    def estimates(extra):
        save_tensors(tensors | extra, tiny_checkpoint("qwen3", tmp_path))
        checkpoint = open_checkpoint(Settings(model=str(tmp_path)), weights=True)
        return [memory._rank_weight_bytes(checkpoint, Settings(), size) for size in (1, 2)]

    layers = sum(tensor.nbytes for tensor in tensors.values()) - table.nbytes
    halved, headers = table.nbytes + (layers + table.nbytes) / 2, table.nbytes / 8
    for extra, tables in (({}, 1), ({"lm_head.weight": table}, 1), ({"lm_head.weight": -table}, 2)):
        assert estimates(extra) == pytest.approx([layers + tables * table.nbytes, halved], abs=headers)


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {"memory.max": GIB}, GIB),
        ("0::/pods/one", {"pods/memory.max": GIB // 2, "pods/one/memory.max": "max"}, GIB // 2),
        ("4:memory:/docker/abc\n1:cpu:/", {"memory/memory.limit_in_bytes": GIB // 4}, GIB // 4),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_control_group_limits_count(tmp_path, membership, limits, expected):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": value for name, value in limits.items()}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert memory.memory_limit(tmp_path) == expected
