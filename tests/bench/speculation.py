"""What n-gram speculation gains on a reply that copies its prompt, and loses on one that does not.

    python -m tests.bench.speculation [--rounds 7]

Each figure is the median, over the rounds, of speed with speculative decoding over that without in the same round.
"""

import argparse
import json
import statistics
import time

from tests.bench.measure import NO_SPECULATION, table, warm
from tests.cluster.launch import Cluster

TOKENS = 80
PASSAGE = (
    "The ferry leaves the north pier at six and calls at three islands before noon. Bicycles travel free on weekdays, "
    "but dogs need a ticket of their own. In winter the last crossing is cancelled whenever the wind passes forty "
    "knots, and passengers are put up at the harbour inn until morning. Tea, soup and newspapers are sold on the "
    "upper deck, where the captain's daughter also answers questions about the seals."
)
# A prompt and a temperature. Told to copy in the second way, the model rewords half of the passage.
WORKLOADS = {
    "copying a passage": (
        f"<|im_start|>user\nRepeat this text word for word:\n\n{PASSAGE}<|im_end|>\n<|im_start|>assistant\n",
        0,
    ),
    "rewording it": (f"Original:\n{PASSAGE}\n\nExact copy:\nThe ferry", 0),
    "free text": ("Here is a story about a lighthouse keeper and her brother.\n\n", 0.8),
}


def decode(cluster, request):
    """The text, and the seconds from its first token to its last."""
    with cluster.http.stream("POST", "/v1/completions", json=request | {"model": cluster.model}) as response:
        events = [(time.perf_counter(), line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    return "".join(json.loads(data)["choices"][0]["text"] for _, data in events), events[-1][0] - events[0][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, rows = parser.parse_args().rounds, []
    with Cluster(*NO_SPECULATION) as plain, Cluster() as speculating:
        clusters = warm(plain), warm(speculating)
        for name, (prompt, temperature) in WORKLOADS.items():
            request = {"prompt": prompt, "temperature": temperature, "max_tokens": TOKENS, "ignore_eos": True}
            ratios = []
            for seed in range(rounds):
                (expected, without), (text, seconds) = (
                    decode(cluster, request | {"seed": seed, "stream": True}) for cluster in clusters
                )
                assert text == expected
                ratios.append(without / seconds)
            rows.append((name, statistics.median(ratios), min(ratios), max(ratios)))
    table(("decode speed with speculative decoding over that without", "median", "least", "most"), *rows)


if __name__ == "__main__":
    main()
