"""What a reasoning budget and a JSON schema cost in decode speed, through a cluster.

    python -m tests.bench.constraints [--rounds 9] [--streams 1 8]

Each figure is the median, over the rounds, of its speed over that of plain requests in the same round.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.bench.measure import NO_SPECULATION
from tests.cluster.launch import SMOL, Cluster

TOKENS = 96
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "about": {"type": "string"}},
    "required": ["name", "age", "about"],
    "additionalProperties": False,
}
# It cannot be finished within TOKENS, so every step is masked.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}
BUDGET = {"thinking_budget": TOKENS - 16, "think_stop_sentence": "Time is up, so I answer now."}
# The prompts are about equally long. Only the budget's leaves reasoning open.
VARIANTS = {
    "plain": {"prompt": "</think>Some people, in JSON:"},
    "budget": {"prompt": "<think>Some people, in JSON:", "logits_processors_args": BUDGET},
    "schema": {"prompt": "</think>Some people, in JSON:", "structured_outputs": {"json": SCHEMA}},
}


def tokens_a_second(cluster, fields, streams):
    def complete(_):
        body = fields | {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
        usage = cluster.http.post("/v1/completions", json=body).raise_for_status().json()["usage"]
        assert usage["completion_tokens"] == TOKENS
        assert bool(usage["completion_tokens_details"]["reasoning_tokens"]) == ("logits_processors_args" in fields)

    began = time.perf_counter()
    with ThreadPoolExecutor(streams) as threads:
        list(threads.map(complete, range(streams)))
    return streams * TOKENS / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    options = parser.parse_args()

    print("| Streams | Request | Tokens a second | Cost | Range over the rounds |\n|---|---|---|---|---|")
    with Cluster("--reasoning-parser", "think", *NO_SPECULATION, model=options.model) as cluster:
        for fields in VARIANTS.values():
            tokens_a_second(cluster, fields, 1)
        for streams in options.streams:
            speeds = {name: [] for name in VARIANTS}
            for number in range(options.rounds):
                for name in reversed(VARIANTS) if number % 2 else VARIANTS:
                    speeds[name].append(tokens_a_second(cluster, VARIANTS[name], streams))
            for name, measured in speeds.items():
                costs = [1 - speed / plain for speed, plain in zip(measured, speeds["plain"], strict=True)]
                spread = f"{statistics.median(costs):.1%} | {min(costs):.1%} to {max(costs):.1%}"
                print(f"| {streams} | {name} | {statistics.median(measured):.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
