"""The real hub client, in a process of its own, against a small hub on this host that notes what it is asked."""

import functools
import hashlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.checkpoints import tiny_checkpoint

COMMIT = "c0ffee" + "0" * 34
UNUSED = ("merges.txt", "vocab.json", "vocab.txt", "tokenizer.model", "preprocessor_config.json", "other.jinja")
OPEN = """
import logging, sys
from cleave.checkpoint.source import open_checkpoint
from cleave.errors import StartupError
from cleave.settings import Settings

logging.getLogger("cleave").addHandler(logging.StreamHandler())
logging.getLogger("cleave").setLevel("INFO")
for model in sys.argv[2:]:
    name, _, revision = model.partition("@")
    try:
        settings = Settings(model=name, revision=revision or None)
        print(open_checkpoint(settings, weights=sys.argv[1] == "True", progress=True).key)
    except StartupError as error:
        print(error)
"""


@functools.cache
def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (route := re.fullmatch(pattern, path)):
            return self.answer(404)
        repo, verb, revision, name = route.groups()
        folder = self.server.root / repo
        if not folder.exists():
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "resolve" and repo.endswith("gated"):
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if verb == "resolve":
            body = (folder / name).read_bytes()
            return self.answer(200, {"ETag": digest(folder / name), "X-Repo-Commit": COMMIT}, body)
        files = [
            {
                "type": "file",
                "path": file.name,
                "size": file.stat().st_size,
                "oid": digest(file),
            }
            for file in folder.iterdir()
        ]
        return self.answer(200, body=json.dumps(files if verb == "tree" else {"id": repo, "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Routes)
        self.root, self.asked = root, []

    def open(self, *models, weights=True, stderr=subprocess.PIPE, prefix=(), **variables):
        """One line for each model: its key, or the refusal."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.root / "home")}
        environment = inherited | own | {"no_proxy": "127.0.0.1", "TERM": "xterm", "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment |= variables
        command = [*prefix, sys.executable, "-c", OPEN, str(weights), *models]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True, check=True)
        self.log = done.stderr
        return done.stdout.splitlines()

    def fetched(self):
        return {path.rpartition("/")[2] for path in self.asked if "/resolve/" in path}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path):
    folder = tiny_checkpoint("ernie4_5", tmp_path / "baidu/ERNIE-tiny", shards=2)
    for unwanted in ("modeling_ernie.py", "pytorch_model.bin", "consolidated.safetensors", *UNUSED):
        (folder / unwanted).write_text("unwanted")
    server = Hub(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.stop()


def test_only_what_is_needed_is_fetched_and_only_once(hub):
    small = {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"}
    [key] = hub.open("PaddlePaddle/ERNIE-tiny", weights=False)
    assert hub.fetched() == small

    assert hub.open("baidu/ERNIE-tiny") == [key]
    assert hub.fetched() == small | {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
    assert re.fullmatch(r"Downloading baidu/ERNIE-tiny \([\d.]+ KiB\)\n", hub.log)

    hub.asked.clear()
    assert hub.open("baidu/ERNIE-tiny", f"baidu/ERNIE-tiny@{COMMIT}") == [key, key]
    assert hub.asked == []


def test_faults_are_one_line_and_come_before_any_weights(hub):
    tiny_checkpoint("llama", hub.root / "some/gpt", model_type="gpt2")
    tiny_checkpoint("llama", hub.root / "some/gated")
    (tiny_checkpoint("llama", hub.root / "some/partial", shards=2) / "model-00002-of-00002.safetensors").unlink()
    expected = {
        "some/typo": "Unknown model 'some/typo'",
        "not a name": "Unknown model 'not a name'",
        "baidu/ERNIE-tiny@v9": "has no revision 'v9'",
        "some/gated": "is gated",
        "some/gpt": "'gpt2' is not supported",
        "some/partial": "shard 'model-00002-of-00002.safetensors' of some/partial is missing",
    }
    for line, message in zip(hub.open(*expected), expected.values(), strict=True):
        assert message in line
    assert not [name for name in hub.fetched() if name.endswith(".safetensors")]


def test_cache_without_a_listing_serves_while_the_hub_is_down(hub):
    [key] = hub.open("baidu/ERNIE-tiny")
    shutil.rmtree(hub.root / "home/hub/models--baidu--ERNIE-tiny/trees")
    hub.stop()
    cached, uncached = hub.open("baidu/ERNIE-tiny", "some/other")
    assert cached == key
    assert uncached.startswith("Cannot download config.json of some/other, and it is not cached")


@pytest.mark.parametrize("listed", [True, False])
def test_offline_all_that_a_partial_cache_lacks_is_named(hub, listed):
    hub.open("baidu/ERNIE-tiny")
    cache = hub.root / "home/hub/models--baidu--ERNIE-tiny"
    for name in ("tokenizer.json", "model-00002-of-00002.safetensors"):
        (cache / "snapshots" / COMMIT / name).unlink()
    if not listed:
        shutil.rmtree(cache / "trees")
    [line] = hub.open("baidu/ERNIE-tiny", HF_HUB_OFFLINE="1")
    assert " tokenizer.json, model-00002-of-00002.safetensors of baidu/ERNIE-tiny" in line


def test_a_download_that_cannot_be_written_is_one_line_and_is_not_kept(hub):
    [line] = hub.open("baidu/ERNIE-tiny", prefix=["prlimit", "--fsize=60000"])
    assert re.fullmatch(r"Cannot download baidu/ERNIE-tiny to \S+: File too large\. Set HF_HOME .*", line)
    assert re.fullmatch("[0-9a-f]{32}", hub.open("baidu/ERNIE-tiny")[0])


def test_download_draws_a_full_bar_on_a_terminal(hub):
    screen, terminal = pty.openpty()
    try:
        hub.open("baidu/ERNIE-tiny", stderr=terminal)
        drawn = os.read(screen, 1 << 16).decode(errors="replace")
    finally:
        os.close(screen)
        os.close(terminal)
    assert "━" in drawn
    assert re.search(r"(2\d\d\.\d)/\1 KiB", drawn)
