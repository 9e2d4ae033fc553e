"""What large input costs the front end: ten times the size, and just past each limit."""

import json
import time
from pathlib import Path

from tests.bench.measure import table
from tests.cluster.launch import Cluster
from tests.gateway.test_limits import CASES

HELLO = [{"role": "user", "content": "Hello"}]


def tool(number):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    return {"type": "function", "function": {"name": f"tool_{number}", "parameters": schema}}


# These routes are answered without the model.
GROWING = {
    "characters of text": (3000, "/tokenize", lambda n: {"prompt": "Some words. " * (n // 12)}),
    "messages": (50, "/tokenize", lambda n: {"messages": HELLO * n}),
    "tools": (10, "/tokenize", lambda n: {"messages": HELLO, "tools": list(map(tool, range(n)))}),
    "token ids": (800, "/detokenize", lambda n: {"tokens": [1000] * n}),
}


def seconds(cluster, path, body, status):
    content, best = json.dumps(body).encode(), float("inf")
    for _ in range(3):
        began = time.perf_counter()
        response = cluster.http.post(path, content=content)
        best = min(best, time.perf_counter() - began)
        assert response.status_code in status, response.text[:300]
    return best


def peak(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def main():
    with Cluster("--prefill", 0) as cluster:
        rows = []
        for name, (usual, path, body) in GROWING.items():
            small, large, huge = (seconds(cluster, path, body(usual * scale), {200}) for scale in (1, 10, 100))
            rows.append((f"{usual} {name}", 1000 * small, large / small, huge / large))
        table(("input", "ms", "ten times it costs", "ten times that costs"), *rows)

        pids = [cluster.members(role)[0]["pid"] for role in ("gateway", "preprocessor")]
        before = sum(map(peak, pids))
        bodies = [{"messages": HELLO} | fields(most + 1) for most, param, fields in CASES if param != "prompt"]
        bodies += [{"messages": [{"role": "user", "content": "word " * (size // 5)}]} for size in (30 << 20, 40 << 20)]
        slowest = max(seconds(cluster, "/v1/chat/completions", body, {400, 413}) for body in bodies)
        print(
            f"{len(bodies)} inputs past a limit: the slowest refusal took {slowest:.2f} s, and the peak memory of "
            f"gateway and preprocessor rose by {(sum(map(peak, pids)) - before) >> 20} MiB in all."
        )


if __name__ == "__main__":
    main()
