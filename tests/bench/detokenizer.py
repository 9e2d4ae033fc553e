"""What a token costs the postprocessor early and late in a reply: python -m tests.bench.detokenizer"""

import json
import math
import statistics
import time

from cleave.checkpoint.source import open_checkpoint
from cleave.settings import Settings
from cleave.v1.decode_pb2 import Output
from cleave.v1.job_pb2 import Choice, Job
from tests.postprocessor.replies import Replier

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = 'The quick brown fox said "1 < 2".\n\n你好，世界 🦙 Café. '
EARLY, LATE = 30, 30_000
TURNS = 100
ROUNDS = 3

TOOLS = {"parser": "hermes", "names": ["write"], "parallel": True}
CALL_START = '<tool_call>\n{"name": "write", "arguments": {"text": "'
IN_STRING = json.dumps(PROSE, ensure_ascii=False)[1:-1]
# name: the job, what the reply begins with, and what it then repeats
REPLIES = {
    "text": (Job(), "", PROSE),
    "text, 4 stops": (Job(sampling={"stop": ["\n\nUser:", "</s>", "The end", "###"]}), "", PROSE),
    "text, 64 stops that nearly match": (Job(sampling={"stop": [f"{PROSE * 20}{k}" for k in range(64)]}), "", PROSE),
    "reasoning": (Job(reasoning={"parser": "think", "state": "OPEN"}), "", PROSE),
    "answer after reasoning": (Job(reasoning={"parser": "think", "state": "OPEN"}), "</think>", PROSE),
    "tool arguments": (Job(tool_use=TOOLS), CALL_START, IN_STRING),
}
# name: a reply's beginning, what it repeats, and its end
CALLS = {
    "one long call": (CALL_START, IN_STRING, '"}}\n</tool_call>'),
    "arguments before the name": ('<tool_call>{"arguments": {"text": "', IN_STRING, '"}, "name": "write"}</tool_call>'),
    "many calls": ("", f'{CALL_START}a"}}}}\n</tool_call>\n', ""),
    "malformed calls": ("", '<tool_call>{"arguments": [[ ', ""),
    "nesting that never closes": ('<tool_call>{"arguments": ', "[ ", ""),
}


def seconds(stream, outputs):
    start = time.process_time()
    for output in outputs:
        stream.feed(output)
    return time.process_time() - start


def one_by_one(token_ids):
    return [Output(token_ids=[token_id]) for token_id in token_ids]


def cost_by_position(model, job, beginning, repeated):
    """Seconds a token at both positions, timed in turns on the same tokens: a new stream, then the long one."""
    lead, unit = model.encode(beginning), model.encode(repeated)

    def stream_at(position):
        return model.open(job, Choice(token_ids=lead + unit * math.ceil(position / len(unit))))

    window, long = one_by_one(unit), stream_at(LATE)
    turns = [(seconds(stream_at(EARLY), window), seconds(long, window)) for _ in range(TURNS)]
    return [statistics.median(times) / len(unit) for times in zip(*turns, strict=True)]


def cost_by_length(model, beginning, repeated, end, tokens):
    unit = model.encode(repeated)
    outputs = one_by_one(model.encode(beginning) + unit * (tokens // len(unit)) + model.encode(end))
    outputs.append(Output(token_ids=[model.end], finish_reason="STOP"))
    return min(seconds(model.open(Job(tool_use=TOOLS), Choice()), outputs) for _ in range(ROUNDS))


def main():
    model = Replier(open_checkpoint(Settings(model=MODEL), weights=False))
    print(f"| Reply | µs a token at {EARLY} | at {LATE:,} | Ratio |\n|---|---|---|---|")
    for name, case in REPLIES.items():
        early, late = cost_by_position(model, *case)
        print(f"| {name} | {early * 1e6:.1f} | {late * 1e6:.1f} | {late / early:.2f} |")
    print("\n| Tool calls | ms for 3,000 tokens | for 30,000 | Ratio |\n|---|---|---|---|")
    for name, case in CALLS.items():
        short, long = (cost_by_length(model, *case, tokens) for tokens in (3_000, 30_000))
        print(f"| {name} | {short * 1e3:.1f} | {long * 1e3:.1f} | {long / short:.1f} |")


if __name__ == "__main__":
    main()
