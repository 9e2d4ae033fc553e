"""The memory and the speed of `cleave run-batch` over a long file of cheap lines, on a tiny model.

python -m tests.bench.run_batch [LINES]
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.bench.measure import table
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE


def request(number):
    text = f"This is line number {number}."
    url, body = [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], "max_tokens": 1}),
        ("/v1/completions", {"prompt": text, "max_tokens": 1}),
        ("/v1/embeddings", {"input": text, "dimensions": 8}),
    ][number % 3]
    return json.dumps({"custom_id": f"request-{number}", "method": "POST", "url": url, "body": body}) + "\n"


def measure(folder, lines):
    given, results = folder / "in.jsonl", folder / "out.jsonl"
    given.write_text("".join(map(request, range(lines))))
    results.touch()
    command = [*CLEAVE, "run-batch", "-i", given, "-o", results, "--model", tiny_checkpoint("llama", folder / "model")]
    marks, rows, done, began = [lines // 10, lines // 4, lines // 2, lines * 9 // 10], [], 0, time.monotonic()
    with subprocess.Popen([*command, "--log-level", "warning"]) as run, results.open("rb") as written:
        process = psutil.Process(run.pid)
        while run.poll() is None:
            time.sleep(0.2)
            done += written.read().count(b"\n")
            if marks and done >= marks[0]:
                with suppress(psutil.Error):
                    rows.append((f"{marks.pop(0):,}", process.memory_info().rss >> 20))
    seconds = time.monotonic() - began
    with results.open("rb") as written:
        found = [(result["custom_id"], result["error"]) for result in map(json.loads, written)]
    assert found == [(f"request-{number}", None) for number in range(lines)]
    table(("Lines written", "Resident MiB"), *rows)
    began = time.monotonic()
    subprocess.run([*command, "--log-level", "warning"], check=True)
    print(f"{lines:,} lines in {seconds:.0f} s; checked for a resume in {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 100_000)
