"""What sampling costs a GPU, and what preparing a step while the last one runs saves."""

from statistics import mean
from unittest.mock import patch

import numpy as np

from cleave.engine.sampling.draw import uniforms
from cleave.ops.gpu.ops import GpuOps
from cleave.ops.sampling import Ask, Rules, Table
from cleave.settings import Settings
from tests.bench.gpu import engines, timing
from tests.bench.gpu.shapes import LLAMA, SHAPES
from tests.bench.measure import table

VOCAB = SHAPES[LLAMA]["vocab_size"]
KINDS = {
    "greedy": {},
    "temperature": {"scale": 1},
    "top-p 0.9": {"scale": 1, "top_p": 0.9},
    "top-k 50, top-p 0.9": {"scale": 1, "top_k": 50, "top_p": 0.9},
    "greedy, penalty, mask": {"penalties": Table(VOCAB, 0), "allowed": np.full(VOCAB // 8, 0x55, np.uint8)},
    "temperature, 20 logprobs": {"scale": 1, "top_logprobs": 20},
}
_REPEATS = 20  # in one graph, whose own launch would otherwise count


def microseconds(ops, sampler, kind, rows, seed):
    logits = ops.tensors.from_numpy(np.random.default_rng(rows).standard_normal((rows, VOCAB), np.float32) * 3)
    with patch.object(ops.device.main, "launch", wraps=ops.device.main.launch) as launch:
        sampler.begin(logits, [Ask(row, Rules(randomness=uniforms(seed, row, 0), **kind)) for row in range(rows)])()
    launches = [call.args[0] for call in launch.call_args_list if call.args[0].kernel.__name__ != "fill"]
    return timing.in_turns(timing.of_launches(ops.device, launches * _REPEATS))[0] / _REPEATS * 1e6


def measure(device):
    ops = GpuOps(Settings(device="gpu"), device)
    sampler, lines = ops.sampler(VOCAB), []
    for name, kind in KINDS.items():
        many = microseconds(ops, sampler, kind, 64, 0)
        lines.append((name, mean(microseconds(ops, sampler, kind, 1, seed) for seed in range(4)), many))
    table(("Sampling", "1 row (µs)", "64 rows (µs)"), *lines)

    local, lines = engines.open_engine(LLAMA, None), []
    for local.engine.overlaps in (True, False):
        steps = (engines.decode_seconds(local, LLAMA, sequences) * 1e3 for sequences in (1, 64))
        lines.append(("Prepared ahead" if local.engine.overlaps else "Each in turn", *steps))
    table((f"Steps of {LLAMA}", "Batch 1 (ms)", "Batch 64 (ms)"), *lines)
