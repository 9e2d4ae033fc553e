"""Real engines at the shapes of large models, with random weights that are made on the GPU."""

import json
import tempfile
import zlib
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import triton.language as tl

from cleave.checkpoint.source import open_checkpoint
from cleave.engine.loading import load_engine
from cleave.models.weights import Weights
from cleave.ops.device import Launch
from cleave.ops.gpu.driver.arguments import Pointer
from cleave.ops.gpu.kernels.prelude import begin, jit
from cleave.ops.gpu.weights import allocate_matrix, write_lines
from tests.checkpoints import tiny_checkpoint, tiny_config

LLAMA, ERNIE = "Llama-3-8B", "ERNIE-21B-A3B"
_BOTH = {"head_dim": 128, "rope_theta": 500_000.0, "max_position_embeddings": 32_768}
SHAPES = {
    LLAMA: tiny_config(
        "llama",
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        **_BOTH,
    ),
    ERNIE: tiny_config(
        "ernie4_5_moe",
        vocab_size=103_424,
        hidden_size=2560,
        intermediate_size=12_288,
        num_hidden_layers=28,
        num_attention_heads=20,
        num_key_value_heads=4,
        moe_num_experts=64,
        moe_k=6,
        moe_intermediate_size=1536,
        moe_num_shared_experts=2,
        tie_word_embeddings=True,
        **_BOTH,
    ),
}
_PIECE = 1 << 28  # weights made at a time


@jit
def _normal(target, seed, count, deviation):
    begin()
    place = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + place, tl.randn(seed, place, n_rounds=7) * deviation, place < count)


def normal(device, seed, count, kind, deviation=1.0):
    target = Pointer(device.allocate(count * (4 if kind == "fp32" else 2)), kind)
    arguments = {"target": target, "seed": seed % (1 << 31), "count": count, "deviation": deviation}
    device.main.launch(Launch(_normal, (-(-count // 1024),), arguments))
    return target


def random_matrix(device, name, count, outputs, inputs, *, exact=False, quantized=False):
    matrix = allocate_matrix(device, count, outputs, inputs, exact=exact, quantized=quantized)
    for first in range(0, count * outputs, step := _PIECE // inputs):
        lines = min(step, count * outputs - first)
        source = normal(device, zlib.crc32(f"{name} {first}".encode()), lines * inputs, "bf16", inputs**-0.5)
        write_lines(device, matrix, first, lines, source)
    return matrix


@cache
def _folder(name, layers):
    """With the config of the large model, beside tensors that are never read."""
    holder = tempfile.TemporaryDirectory(prefix="cleave-shapes-")
    tiny_checkpoint("llama", Path(holder.name))
    config = SHAPES[name] | ({"num_hidden_layers": layers} if layers else {})
    (Path(holder.name) / "config.json").write_text(json.dumps(config))
    return holder


@contextmanager
def random_weights():
    """Meanwhile, loading a model asks only for the shapes of its matrices. Its vectors are all ones."""

    def ones(*shape):
        return lambda: np.broadcast_to(np.float32(1), shape)

    def load(ops, name, count, read, exact=False):
        return random_matrix(ops.device, name, count, *read().shape, exact=exact, quantized=ops._quantized)

    with (
        patch.multiple(
            Weights,
            find=lambda _, name, *shape: SimpleNamespace(read=ones(*shape)),
            reader=lambda _, parts, shares, inputs: ones(sum(parts.values()), inputs),
        ),
        patch.multiple(
            "cleave.ops.gpu.ops.GpuOps",
            load_matrix=lambda ops, name, read, exact=False: load(ops, name, 1, read, exact),
            load_experts=lambda ops, name, count, read: load(ops, name, count, lambda: read(0)),
        ),
    ):
        yield


def shaped_checkpoint(name, settings, layers=None):
    return open_checkpoint(settings.model_copy(update={"model": _folder(name, layers).name}), weights=True)


def random_engine(name, settings, role):
    with random_weights():
        return load_engine(settings, shaped_checkpoint(name, settings), role)
