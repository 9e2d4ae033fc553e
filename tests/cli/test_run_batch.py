"""`cleave run-batch`, with a model of its own and through a cluster."""

import json
import os
import pty
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from cleave.cli.main import main
from cleave.offline.batchfile import lines as batch_lines
from tests.adapters.folders import cases, write_adapter, write_base
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE, SMOL, Cluster, Process, free_port, until
from tests.models.agreement import TOLERANCE
from tests.scoring_checkpoints import DOCUMENTS, MARCO, QUERY, scoring_checkpoint

HELLO = [{"role": "user", "content": "Café, 你好!\u2028"}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("batch"))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("cleave.cli.run_batch.start_logging", lambda *_: None)  # it would outlast the test
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"Line {custom_id}", "max_tokens": 3, "seed": 1}
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def numbered(count):
    return "".join(line(number) + "\n" for number in range(count))


def invoke(files, *flags):
    return CliRunner().invoke(main, ["run-batch", "-i", str(files[0]), "-o", str(files[1]), *map(str, flags)])


def run(files, *flags):
    result = invoke(files, *flags)
    assert result.exit_code == 0, result.output or result.exception
    return read(files[1])


def refusal(files, *flags):
    before = files[1].read_bytes()
    result = invoke(files, *flags)
    assert (result.exit_code, files[1].read_bytes()) == (1, before)
    return result.output


def read(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def steady(value):
    """Without what differs from run to run."""
    if isinstance(value, dict):
        passing = ("id", "request_id", "created", "created_at", "cached_tokens")
        return {name: steady(item) for name, item in value.items() if name not in passing}
    return list(map(steady, value)) if isinstance(value, list) else value


def test_offline_and_through_a_cluster_each_line_gets_the_http_apis_reply(cluster, files):
    greedy = {"temperature": 0, "model": SMOL}
    requests = [
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 4, "logprobs": True, **greedy}),
        ("/v1/completions", {"prompt": ["One, two,", "a"], "n": 2, "seed": 3, "echo": True, "max_tokens": 3}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 4, **greedy}),
        ("/v1/embeddings", {"input": ["a", "b c"], "dimensions": 4, "model": "null"}),
        ("/v1/embeddings", {"input": ["a", ""]}),
        ("/v1/chat/completions", {"messages": HELLO, "temperature": -1}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    ]
    replies = [cluster.http.post(url, json=body) for url, body in requests]
    assert [reply.status_code for reply in replies] == [200] * 4 + [400] * 3
    files[0].write_text("\n".join(line(at, url, **body, stream=True) for at, (url, body) in enumerate(requests)))
    for flags in (["--model", SMOL], ["--url", f"{cluster.url}/v1"]):
        results = run(files, "--overwrite", *flags)
        assert [steady(result["response"]) for result in results] == [
            {"status_code": reply.status_code, "body": steady(reply.json())} for reply in replies
        ]
        assert [result["error"] and result["error"]["line"] for result in results] == [None] * 4 + [5, 6, 7]


def test_a_reranker_answers_its_own_routes(files):
    rerank = line("a", "/v1/rerank", query=QUERY, documents=DOCUMENTS, top_n=1)
    files[0].write_text(rerank + "\n" + line("b", "/score", text_1=QUERY, text_2=DOCUMENTS))
    ranking, scores = (result["response"]["body"] for result in run(files, "--model", MARCO))
    assert [(each["index"], each["relevance_score"]) for each in ranking["results"]] == [
        (1, scores["data"][1]["score"])
    ]


def test_a_classifier_reads_a_conversation_in_its_template(files, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("User: {{ messages[0].content }}")
    chat = line("a", "/classify", messages=[{"role": "user", "content": "Hi"}])
    files[0].write_text(chat + "\n" + line("b", "/classify", input="User: Hi"))
    results = run(files, "--model", scoring_checkpoint("qwen3-classifier", tmp_path), "--chat-template", template)
    assert results[0]["response"]["body"]["data"] == results[1]["response"]["body"]["data"]


def test_a_line_that_names_an_adapter_gets_pefts_logprobs(files, tmp_path):
    base, (expected, *_) = write_base("all-linear", tmp_path / "base"), cases()["all-linear"]["replies"]
    adapter = write_adapter("all-linear", tmp_path / "mine", base)
    body = {"prompt": expected["prompt"] + expected["tokens"], "echo": True, "logprobs": 0, "max_tokens": 1}
    files[0].write_text(line("a", model="mine", **body) + "\n" + line("b", **body))

    def adapted(*flags):
        replies = [result["response"]["body"] for result in run(files, *flags, "--overwrite")]
        peft = pytest.approx(expected["logprobs"], abs=TOLERANCE)
        return [(each["model"], each["choices"][0]["logprobs"]["token_logprobs"][-13:-1] == peft) for each in replies]

    assert adapted("--model", adapter, "--served-model-name", "mine") == [("mine", True)] * 2
    flags = "--model", base, "--lora-modules", f"mine={adapter}"
    assert adapted(*flags) == [("mine", True), (str(base), False)]
    write_adapter("all-linear", adapter, base, seed="trained again")
    assert "other adapters" in refusal(files, *flags)


def test_a_bad_line_gets_its_own_error_and_the_rest_run(tiny, files, monkeypatch):
    monkeypatch.setattr(batch_lines, "MAX_LINE_CHARACTERS", 1000)
    bad = {
        b'{"custom_id": "cut': (None, "not valid JSON"),
        b"[1, 2]": (None, "must be a JSON object"),
        b"[" * 500: (None, "levels of JSON nesting"),
        b"x" * 2500: (None, "over the limit of 1000"),
        line("é").encode("latin-1"): (None, "not UTF-8"),
        b'{"url": "/v1/completions", "body": {}}': (None, "`custom_id` is required"),
        line(0).encode(): ("0", "line 1 has this one"),
        line("u", "/v1/load_lora_adapter").encode(): ("u", "`url` must be one of"),
        line("g").replace("POST", "GET").encode(): ("g", "must be POST"),
        b'{"custom_id": 7, "url": "/v1/completions"}': (7, "`body` is required"),
        line("m", prompt="a", model="other").encode(): ("m", "'other' does not exist"),
        line("t", prompt="a", max_tokens=9999).encode(): ("t", "maximum context length"),
    }
    files[0].write_bytes(b"".join(line(at).encode() + b"\n" + text + b"\n" for at, text in enumerate(bad)))
    results = run(files, "--model", tiny)
    assert [(each["custom_id"], each["error"]) for each in results[::2]] == [(str(at), None) for at in range(len(bad))]
    for at, (result, (custom_id, message)) in enumerate(zip(results[1::2], bad.values(), strict=True)):
        assert (result["custom_id"], result["error"]["line"]) == (custom_id, 2 * at + 2)
        assert message in result["error"]["message"]


def test_lines_without_a_seed_get_samples_of_their_own(tiny, files):
    files[0].write_text("\n".join(line(at, prompt=["a", "a"], max_tokens=12, ignore_eos=True) for at in range(2)))
    choices = [choice for result in run(files, "--model", tiny) for choice in result["response"]["body"]["choices"]]
    assert len({choice["text"] for choice in choices}) == 4
    seeded = run(files, "--model", tiny, "--seed", 5, "--overwrite")
    assert len({choice["text"] for result in seeded for choice in result["response"]["body"]["choices"]}) == 4
    files[1].write_bytes(files[1].read_bytes().splitlines(keepends=True)[0])
    assert steady(run(files, "--model", tiny, "--seed", 5)) == steady(seeded)


def test_files_as_people_save_them_give_the_same_results(tiny, files):
    text = line("é", "/v1/chat/completions", messages=HELLO, max_tokens=3, seed=1) + "\n" + numbered(2)
    files[0].write_text(text)
    clean = run(files, "--model", tiny)
    assert [result["error"] for result in clean] == [None] * 3
    spaced = "\n" + text.replace("\n", " \r\n\t\r\n")
    saved = spaced.encode("utf-8-sig"), spaced.encode("utf-16"), text.replace("\n", "\r\ufeff").encode()
    for data in saved:
        files[0].write_bytes(data)
        assert run(files, "--model", tiny) == clean  # they are one batch, and it is done
    files[0].write_text(text.replace("POST", "post").replace("/v1/completions", "V1/Completions/").rstrip())
    assert steady(run(files, "--model", tiny, "--overwrite")) == steady(clean)


@contextmanager
def scripted(answer, get=lambda path: (200, {"data": [{"id": "served"}]})):
    """A server that stands for a cluster or its proxy. `answer` gives a status and a body for each request's body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*get(self.path))

        def do_POST(self):
            self.reply(*answer(json.loads(self.rfile.read(int(self.headers["content-length"])))))

        def reply(self, status, body):
            if status:  # else the connection just ends
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body, indent=1).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield ["--url", f"127.0.0.1:{server.server_port}", "--max-concurrency", 4]
        finally:
            server.shutdown()


def error(status, code, **fields):
    return status, {"error": {"code": code, "message": code, **fields}}


def test_a_run_that_was_cut_at_any_byte_carries_on_with_only_the_lines_that_are_left(files):
    files[0].write_text(numbered(2))
    asked = []
    with scripted(lambda body: asked.append(body["prompt"]) or (200, {"é": 1})) as flags:
        run(files, *flags)
        whole = files[1].read_bytes()
        first = whole.index(b"\n")
        for size in [*range(0, len(whole), 19), first, first + 1, whole.index("é".encode()) + 1, len(whole) - 1]:
            for tail in (b"", b"\0" * 9):
                files[1].write_bytes(whole[:size] + tail)
                asked.clear()
                run(files, *flags)
                assert files[1].read_bytes() == whole
                assert sorted(asked) == ["Line 0", "Line 1"][(size >= first) + (size >= len(whole) - 1) :]


def test_a_killed_run_loses_and_doubles_no_line(tiny, files):
    files[0].write_text(numbered(1200))
    command = [*CLEAVE, "run-batch", "-i", files[0], "-o", files[1], "--model", tiny]
    with Process(command) as killed:
        until(lambda: files[1].exists() and files[1].stat().st_size, what=lambda: killed.log)
        killed.process.send_signal(signal.SIGSTOP)
        until(lambda: os.waitpid(killed.process.pid, os.WUNTRACED))
        assert "Another run is writing" in refusal(files, "--model", tiny)
        killed.process.kill()
    kept = files[1].read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 1199
    resumed = run(files, "--model", tiny)
    assert files[1].read_bytes().startswith(kept)
    assert [result["custom_id"] for result in resumed] == list(map(str, range(1200)))
    assert steady(resumed) == steady(run(files, "--model", tiny, "--overwrite"))


def test_another_batchs_output_is_left_as_it_is(tiny, files, tmp_path):
    files[0].write_text(numbered(3))
    done = run(files, "--model", tiny)
    files[0].write_text(numbered(3).replace("Line 1", "Changed"))
    assert "does not answer line 2" in refusal(files, "--model", tiny)
    files[0].write_text(numbered(2))
    assert "ends before it" in refusal(files, "--model", tiny)
    files[0].write_text(numbered(4))
    assert "another model" in refusal(files, "--model", tiny_checkpoint("qwen2", tmp_path / "other"))
    assert run(files, "--model", tiny)[:-1] == done  # a line was added
    whole = files[1].read_bytes()
    for foreign in (b"notes", b'{"id": 1}\n', b'{"id":"batch_req_0', whole[:50] + whole[whole.index(b"\n") :]):
        files[1].write_bytes(foreign)
        assert "--overwrite" in refusal(files, "--model", tiny)
    assert "Unknown model" in refusal(files, "--model", tmp_path / "missing", "--overwrite")
    assert "is the input file" in refusal((files[0], files[0]), "--model", tiny, "--overwrite")


def test_a_server_in_trouble_turns_no_good_line_into_an_error(files):
    troubles = [(0, b""), error(429, "overloaded"), error(503, "unavailable"), (502, b"<html>"), (200, b'{"cut')]
    troubles += [error(500, "internal_error"), error(404, "model_not_found"), (404, b"no route"), error(408, "late")]
    scripts = {f"Line {at}": [trouble] * 2 + [(200, {"ok": at})] for at, trouble in enumerate(troubles)}
    scripts |= {"poison": [error(500, "internal_error")] * 3, "unknown": [error(404, "model_not_found")]}
    bad = line("p", prompt="poison") + "\n" + line("u", prompt="unknown", model="never served")
    files[0].write_text(numbered(len(troubles)) + bad)
    with scripted(lambda body: scripts[body["prompt"]].pop(0)) as flags:
        *good, poison, unknown = run(files, *flags)
    assert [result["response"]["body"] for result in good] == [{"ok": at} for at in range(len(troubles))]
    assert (poison["error"]["code"], unknown["error"]["code"]) == ("internal_error", "model_not_found")


@pytest.mark.parametrize(("trouble", "message"), [(error(503, "away"), "Gave up"), (error(401, "key"), "--api-key")])
def test_a_server_that_stays_away_or_refuses_the_key_stops_the_run(files, trouble, message):
    files[0].write_text(numbered(5))
    with scripted(lambda body: trouble if body["prompt"] == "Line 2" else (200, {"ok": 1})) as flags:
        result = invoke(files, *flags, "--retry-timeout", 0.2)
    assert result.exit_code == 1 and message in result.output
    assert [(each["custom_id"], each["error"]) for each in read(files[1])] == [("0", None), ("1", None)]


def test_the_advice_after_a_stop_does_not_erase_the_results(files):
    files[0].write_text(numbered(2))
    with scripted(lambda body: error(503, "away") if body["prompt"] == "Line 1" else (200, {"ok": 1})) as flags:
        flags += ["--retry-timeout", 0.2]
        assert "same command without --overwrite carries on" in invoke(files, *flags, "--overwrite").output
        assert "same command carries on" in invoke(files, *flags).output
        assert "carries on" not in invoke((files[0], os.devnull), *flags).output


def test_lines_without_a_model_wait_for_the_default_while_another_starts_first(files):
    files[0].write_text("\n".join(line(name, prompt="a", model=name) for name in (None, "null", "default", "quick")))
    asked = []

    def get(path):
        asked.append(path)
        names = ["slow", "quick"] if len(asked) > 4 else ["quick"]
        return (200, {"data": [{"id": name} for name in names]}) if "slow" in names or "v1" in path else error(503, "")

    with scripted(lambda body: (200, body), get) as flags:
        for more, models in (([], ["slow"] * 3 + ["quick"]), (["--model", "quick", "--overwrite"], ["quick"] * 4)):
            assert [each["response"]["body"]["model"] for each in run(files, *flags, *more)] == models


def test_a_resumed_run_waits_for_a_model_that_answered_before_the_stop(files):
    files[0].write_text("\n".join(line(at, prompt=str(at), model="second") for at in range(2)))
    with scripted(lambda body: (200, {"ok": 1}) if body["prompt"] == "0" else error(404, "model_not_found")) as flags:
        assert invoke(files, *flags, "--retry-timeout", 0.2).exit_code == 1
        assert "Gave up" in refusal(files, *flags, "--retry-timeout", 0)


def test_a_line_that_the_cluster_is_not_set_up_for_gets_its_own_error(files):
    files[0].write_text(numbered(2))
    unable = error(503, "unavailable", param="model")
    with scripted(lambda body: unable if body["prompt"] == "Line 0" else (200, {"ok": 1})) as flags:
        assert [each["response"]["status_code"] for each in run(files, *flags, "--retry-timeout", 0)] == [503, 200]


def test_on_a_terminal_there_is_a_progress_bar_and_pipes_work(tiny):
    ours, theirs = pty.openpty()
    command = [*CLEAVE, "run-batch", "-i", "-", "-o", "-", "--model", tiny]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        process.stdin.write((numbered(2) + "bad\n").encode())
        process.stdin.close()
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece
        assert [json.loads(text)["custom_id"] for text in process.stdout] == ["0", "1", None]
    assert b"Answering" in shown and b"1 errors" in shown


@pytest.mark.chaos
def test_a_real_cluster_that_sheds_load_and_is_restarted_costs_no_line(tiny, files):
    files[0].write_text(numbered(1500))
    flags = "--port", (port := free_port()), "--grpc-port", 0, "--max-num-seqs", 8, "--max-queued-requests", 4
    with Cluster(*flags, model=tiny) as first:
        batch = Process([*CLEAVE, "run-batch", "-i", files[0], "-o", files[1], "--url", f"127.0.0.1:{port}"])
        batch.wait_for("answered 429")
        until(lambda: files[1].stat().st_size)
        first.process.kill()
    with batch:
        until(lambda: not first.healthy())
        assert len(read(files[1])) < 1500
        with Cluster(*flags, model=tiny):
            assert batch.process.wait(300) == 0, batch.log
    assert [(each["custom_id"], each["error"]) for each in read(files[1])] == [(str(at), None) for at in range(1500)]
