"""What n-gram speculation gains on a reply that copies its prompt, and loses on one that does not.

    python -m tests.bench.speculation [--rounds 5]

Each figure is the median, over the rounds, of decode speed with guessing over that without in the same round.
"""

import argparse
import statistics
import time

from cleave.checkpoint.source import open_checkpoint
from cleave.engine.local import LocalEngine
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from tests.cluster.launch import SMOL
from tests.engine.jobs import Results, make_job, make_start

TOKENS = 80
PASSAGE = (
    "The ferry leaves the north pier at six and calls at three islands before noon. Bicycles travel free on weekdays, "
    "but dogs need a ticket of their own. In winter the last crossing is cancelled whenever the wind passes forty "
    "knots, and passengers are put up at the harbour inn until morning. Tea, soup and newspapers are sold on the "
    "upper deck, where the captain's daughter also answers questions about the seals."
)
WORKLOADS = {
    "copying": (f"Original:\n{PASSAGE}\n\nExact copy:\nThe ferry", 0),
    "free text": ("Here is a story about a lighthouse keeper and her brother.\n\n", 0.8),
}


def decode(engine, job):
    """The tokens, and the seconds from the first of them to the last."""
    job.reporting.ClearField("logprobs")
    results = Results()
    engine.start(make_start(job), {})
    while not results:
        results.take(engine.step())
    began = time.perf_counter()
    while engine.busy:
        results.take(engine.step())
    return results[0].token_ids, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    checkpoint = open_checkpoint(Settings(model=SMOL), weights=True)
    tokenizer = load_tokenizer(checkpoint)
    plain = LocalEngine(Settings(model=SMOL, speculative_tokens=0), checkpoint)
    guessing = LocalEngine(Settings(model=SMOL), checkpoint)
    for name, (prompt, temperature) in WORKLOADS.items():
        ratios = []
        for seed in range(rounds):
            job = make_job(tokenizer.encode(prompt), TOKENS, sampling={"temperature": temperature, "seed": seed})
            (expected, without), (token_ids, seconds) = decode(plain, job), decode(guessing, job)
            assert token_ids == expected
            ratios.append(without / seconds)
        print(f"{name}: {statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
