"""What sampling costs a GPU, and whether it waits for Python between steps: python -m tests.bench.gpu.sampling"""

import time
from statistics import median
from unittest.mock import patch

import numpy as np

from cleave.engine.sampling.draw import uniforms
from cleave.engine.sampling.sampler import Sampler
from cleave.engine.streams import Streams
from cleave.ops.gpu.choose import open_device
from cleave.ops.gpu.ops import GpuOps
from cleave.ops.sampling import Ask, Rules, Table
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from tests.bench.gpu.shapes import LLAMA, SHAPES, random_engine
from tests.engine.jobs import make_job, make_start, tokens

VOCAB = SHAPES[LLAMA]["vocab_size"]
KINDS = {
    "greedy": {},
    "temperature": {"scale": 1},
    "top-p 0.9": {"scale": 1, "top_p": 0.9},
    "top-k 50, top-p 0.9": {"scale": 1, "top_k": 50, "top_p": 0.9},
    "greedy, penalty, mask": {"penalties": Table(VOCAB, 0), "allowed": np.full(VOCAB // 8, 0x55, np.uint8)},
    "temperature, 20 logprobs": {"scale": 1, "top_logprobs": 20},
}
_REPEATS = 20


def kernel_launches(ops, sampler, rows, kind, seed):
    """They stay good until the sampler is next used. Real models' logits are more peaked, which only saves time."""
    logits = ops.tensors.from_numpy(np.random.default_rng(rows).standard_normal((rows, VOCAB), np.float32) * 3)
    with patch.object(ops.device.main, "launch", wraps=ops.device.main.launch) as launch:
        sampler.begin(logits, [Ask(row, Rules(randomness=uniforms(seed, row, 0), **kind)) for row in range(rows)])()
    return [call.args[0] for call in launch.call_args_list if call.args[0].kernel.__name__ != "fill"], logits


def seconds(device, launches):
    replay, times = device.main.graph(launches * _REPEATS), []
    for _ in range(5):
        began = time.perf_counter()
        replay()
        device.main.mark().wait()
        times.append(time.perf_counter() - began)
    return min(times) / _REPEATS


def sampling_times(device):
    """Microseconds of the GPU's time, by kind and rows."""
    ops = GpuOps(Settings(device="gpu"), device)
    sampler = ops.sampler(VOCAB)

    def once(rows, kind, seed):
        launches, _logits = kernel_launches(ops, sampler, rows, kind, seed)
        return seconds(device, launches) * 1e6

    return {
        name: {rows: median(once(rows, kind, seed) for seed in range(seeds)) for rows, seeds in ((1, 5), (64, 1))}
        for name, kind in KINDS.items()
    }


def step_times(engine, settings, rows, steps=40):
    """Milliseconds a step of `rows` streams, with the next step prepared meanwhile and without."""
    streams = Streams(settings, engine, Sampler(settings, load_tokenizer(engine.checkpoint)), None)
    for stream in range(rows):
        job = make_job(tokens(128, stream), 500, sampling={"temperature": 0.7, "top_p": 0.9})
        job.ClearField("reporting")
        streams.start(0, make_start(job, stream), {})
    while len(streams.take_outputs().get(0, ())) < rows:
        engine.step()
    times = {True: [], False: []}
    for engine.looks_ahead in (True, False, False, True):
        engine.step()
        began = time.perf_counter()
        for _ in range(steps):
            engine.step()
            streams.take_outputs()
        times[engine.looks_ahead].append((time.perf_counter() - began) / steps * 1e3)
    for stream in range(rows):
        streams.cancel(0, stream)
    return median(times[True]), median(times[False])


def main():
    settings = Settings(device="gpu", max_model_len=1024, kv_cache_memory_bytes=8 << 30, speculative_tokens=0)
    for name, times in sampling_times(open_device(settings)).items():
        print(f"{name:26}", *(f"{rows:3} rows {micros:6.1f} us" for rows, micros in times.items()), flush=True)
    engine = random_engine(LLAMA, settings, "decode")
    for rows in (1, 64):
        ahead, in_turn = step_times(engine, settings, rows)
        print(f"{LLAMA}, {rows} streams: {ahead:.2f} ms a step, or {in_turn:.2f} ms without looking ahead", flush=True)


if __name__ == "__main__":
    main()
