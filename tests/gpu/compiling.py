"""Compiles the kernels for one architecture with no GPU, as large models call them, and prints what came of it."""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock, patch

import numpy as np
import psutil
import triton

from cleave.models.loading import load_model
from cleave.ops.base import Attention, Lora, Routing
from cleave.ops.device import Buffer, Device
from cleave.ops.gpu.driver.compiler import compile_variant, variant_of
from cleave.ops.gpu.kv import Strided, move_blocks
from cleave.ops.gpu.ops import GpuOps
from cleave.settings import Settings
from tests.bench.gpu.shapes import ERNIE, LLAMA, random_weights, shaped_checkpoint
from tests.ops.maths import batch_of, ints

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}  # the most for one program, on an A100 and on an H100


class Collector(Device):
    """Notes what is launched and runs nothing, so its memory need not exist."""

    memory = stream = share = open = None

    def __init__(self, capability):
        self.name, self.architecture, self.processors, self.grain = "none", f"sm_{capability}", 132, 1 << 10
        self.variants = set()
        self.main = Mock(launch=lambda launch: self.prepare([launch]))

    def allocate(self, size):
        return Buffer(1 << 40, size, None)

    def pinned(self, size):
        memory = Buffer.of(np.empty(size + 16, np.uint8))
        return memory.part(-memory.address % 16, size)

    def prepare(self, launches):
        self.variants.update(map(variant_of, launches))


def call_models(device):
    for name, layers, quantization in ((LLAMA, 1, "wint8"), (ERNIE, 2, None)):
        settings = Settings(device="gpu", quantization=quantization)
        ops = GpuOps(settings, device)
        with random_weights():
            checkpoint = shaped_checkpoint(name, settings, layers)
            model = load_model(checkpoint, ops, settings)
        cache = ops.tensors.kv_cache(device.allocate(1 << 30), model.layout)
        ops.tensors.buffer(model.logits(model.forward(batch_of(([0], [0], 0, 1)), cache)))
    ops.sampler(checkpoint.config.vocab_size)


def call_the_rest(device):
    """What only encoders, images, groups of ranks and KV transfers need."""
    ops = GpuOps(Settings(device="gpu"), device, Mock(size=2))
    x, head = ops.tensors.from_numpy(np.zeros((2, 240))), ops.tensors.from_numpy(np.zeros(80))
    table = ops.load_matrix("table", lambda: np.zeros((9, 240), np.float16))
    stacks = [ops.load_experts("experts", 2, lambda _, n=n: np.zeros((240, n), np.float32)) for n in (240, 120)]
    batch = batch_of(([0, 0], [0], 0, 2), media_rows=ints([0]), media=np.zeros((1, 240)))
    wide = ops.tensors.from_numpy(np.zeros((2, 4096))), ops.load_matrix("wide", lambda: np.zeros((9, 4096), np.float16))
    for y in (
        ops.lora_linear(x, table, None, Lora({}, 0, 64), batch),
        ops.lora_linear(*wide, None, Lora({}, 0, 256), batch),
        ops.embed(table, batch),
        ops.gather(ops.norm(ops.tensors.from_numpy(np.zeros((2, 80))), head, head, 1e-5), 150),
        ops.elementwise("gelu", x),
        ops.elementwise("quick_gelu", x, x),
        ops.gate(x, "gelu_tanh"),
        ops.full_attention(x, Attention(1, 1, 80, 1.0, None, head, head), ints([0, 2]), np.zeros((2, 40))),
        ops.full_attention(x, Attention(1, 1, 80, 1.0, bias=ops.tensors.from_numpy(np.ones(3)), reach=1), ints([0, 2])),
        ops.experts(x, ops.linear(x, table), Routing(2, False, serves=head, held=range(2)), *stacks, batch),
        ops.experts(x, ops.linear(x, table), Routing(2, False, held=range(2)), *stacks, batch, Lora({}, 0, 64)),
    ):
        ops.tensors.buffer(y)
    pool = Strided(device.allocate(8192), 8192)
    device.prepare([move_blocks(pool, pool, pool.memory, 1, 1, 8192)])


def unlike(variants):
    """One of those that differ only in the size of their matrix."""
    sizes = ("OUTPUTS", "INPUTS", "PITCH")
    return {
        variant._replace(parameters=tuple(each for each in variant.parameters if each[0] not in sizes)): variant
        for variant in sorted(variants, key=lambda variant: str(variant.parameters))
    }.values()


def instruction(variant, text):
    """What decides how a matmul rounds: its weights' type, the instruction, and the inputs that go to one lane."""
    weights = next(kind for name, kind, _ in variant.parameters if name == "weight")
    return weights, "warp_group_dot" in text, *sorted(set(re.findall(r"kWidth = \d+", text)))


def main(capability):
    call_models(collector := Collector(capability))
    call_the_rest(collector)
    compile_source, last = triton.compile, threading.local()

    def keeping(*arguments):
        last.compiled = compile_source(*arguments)
        return last.compiled

    def build(variant):
        binary = compile_variant(variant, capability, SHARED_BYTES[capability])
        assert binary.code.startswith(b"\x7fELF")
        return binary.name, instruction(variant, last.compiled.asm["ttgir"]) if "linear" in binary.name else None

    with patch("triton.compile", keeping), ThreadPoolExecutor(psutil.cpu_count()) as threads:
        print(json.dumps(list(set(threads.map(build, unlike(collector.variants))))))


if __name__ == "__main__":
    main(int(sys.argv[1]))
