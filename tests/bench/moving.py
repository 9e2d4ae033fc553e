"""How long a stream of 4,096 tokens pauses when its decode worker drains, dies, or dies with every holder of its KV."""

import itertools
import os
import random
import signal
import time

from tests.bench.measure import NO_SPECULATION, table, warm
from tests.cluster.launch import Cluster, until

PROMPT, NEW_TOKENS = random.Random(1).choices(range(100, 20_000), k=4096), 64


def pause(cluster, number, also=()):
    """The longest ITL and the text, when the stream's worker gets a signal, and those of the roles in `also`."""
    until(lambda: sum(each["state"] == "ready" for each in cluster.members() if each.get("slots")) == 3)
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
    times, text, victims = [], "", []
    for chunk in cluster.client.completions.create(model=cluster.model, prompt=PROMPT, **options):
        times.append(time.monotonic())
        text += chunk.choices[0].text
        if (
            not victims
            and len(times) >= 16
            and (busy := [each for each in cluster.members("decode") if each["requests"]])
        ):
            victims = [each for role in also for each in cluster.members(role)] + busy
            for victim in victims:
                os.kill(victim["pid"], number)
    until(lambda: not {victim["pid"] for victim in victims} & {each["pid"] for each in cluster.members()})
    return max(later - earlier for earlier, later in itertools.pairwise(times)), text


def main():
    with Cluster(*NO_SPECULATION, "--decode", 2, "--grace-period", 0.1) as cluster:
        warm(cluster)
        runs = {
            "a drain": pause(cluster, signal.SIGTERM),
            "a kill, with the prompt cached in prefill": pause(cluster, signal.SIGKILL),
            "a kill of every holder: a whole replay": pause(cluster, signal.SIGKILL, also=["prefill"]),
        }
        assert cluster.log.count("Placing ") >= len(runs) and len({text for _, text in runs.values()}) == 1
    *_, (replay, _) = runs.values()
    table(("after", "pause (s)", "a replay's over it"), *((name, gap, replay / gap) for name, (gap, _) in runs.items()))


if __name__ == "__main__":
    main()
