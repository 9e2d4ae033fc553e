"""The real engine at full size: that its bits do not depend on the batch, and how long its steps take."""

import statistics
import time
from itertools import pairwise

import numpy as np

from cleave.engine.local import LocalEngine
from cleave.settings import Settings
from tests.bench.gpu.shapes import SHAPES, random_weights, shaped_checkpoint
from tests.engine.jobs import generate, make_job, make_start

CONTEXT, PROMPT = 1024, 4096


def open_engine(name, quantization):
    flags = {"max_model_len": 2 * PROMPT, "kv_cache_memory_bytes": 10 << 30, "quantization": quantization}
    # Random weights soon repeat themselves, which speculative decoding would turn into a false lead.
    settings = Settings(device="gpu", enable_prefix_caching=False, speculative_tokens=0, **flags)
    with random_weights():
        return LocalEngine(settings, shaped_checkpoint(name, settings))


def prompt(name, length, seed):
    return np.random.default_rng(seed).integers(0, SHAPES[name]["vocab_size"], length).tolist()


def variance(engine, name):
    """What changes a bit of a sampled reply's logprobs, if anything: others that cut its prompt, or a replay."""
    job = make_job(prompt(name, 2030, 0), 40, sampling={"top_p": 0.9})
    alone = generate(engine, make_start(job))[0]
    if len(set(alone.token_ids)) < 20 or not all(-30 < each.logprob < 0 for each in alone.scores):
        return f"its reply shows nothing: {alone}"
    for others, longest in ((3, 20), (20, 900), (150, 200)):
        lengths = np.random.default_rng(others).integers(1, longest, others)
        starts = [make_start(make_job(prompt(name, n, at), 10 + at % 40), at) for at, n in enumerate(lengths, 1)]
        if generate(engine, *starts, make_start(job))[0] != alone:
            return f"a reply changed beside {others} others"
    replayed = generate(engine, make_start(job, replay=alone.token_ids[:25]))[0]
    if (replayed.token_ids, replayed.scores) != (alone.token_ids[25:], alone.scores[25:]):
        return "a replay changed its reply"
    return None


def _plain(name, length, new, stream):
    job = make_job(prompt(name, length, stream), new, sampling={"temperature": 0.0})
    job.ClearField("reporting")
    return make_start(job, stream)


def decode_seconds(engine, name, sequences):
    """From one step's tokens to the next step's, with scheduling and sampling, once all the sequences run."""
    for stream in range(sequences):
        engine.start(_plain(name, CONTEXT, 100, stream), {})
    moments = []
    while engine.busy:
        if len(engine.step()) == sequences:
            moments.append(time.perf_counter())
    return statistics.mean(later - earlier for earlier, later in pairwise(moments[5:-5]))


def prefill_seconds(engine, name):
    def once(stream):
        start, began = _plain(name, PROMPT, 1, stream), time.perf_counter()
        generate(engine, start)
        return time.perf_counter() - began

    return statistics.median(map(once, range(5)))


def step_bytes(name, quantization):
    """What a step at batch 1 must read: the weights that its token uses, and the KV of the prompt."""
    config = SHAPES[name]
    hidden, layers, size = config["hidden_size"], config["num_hidden_layers"], config["head_dim"]
    dense = config.get("moe_layer_start_index", layers)
    experts = config.get("moe_k", 0) + config.get("moe_num_shared_experts", 0)
    inner = dense * config["intermediate_size"] + (layers - dense) * experts * config.get("moe_intermediate_size", 0)
    heads = 2 * (config["num_attention_heads"] + config["num_key_value_heads"])
    weights = hidden * (layers * heads * size + 3 * inner + config["vocab_size"])
    return weights * (1 if quantization else 2) + CONTEXT * layers * config["num_key_value_heads"] * size * 4
