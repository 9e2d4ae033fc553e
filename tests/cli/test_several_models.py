"""One `cleave serve` with several models."""

import json
import os
import re
import signal
import sys

from click.testing import CliRunner

from cleave.cli.lineup import ModelEntry
from cleave.cli.main import main
from cleave.cli.plan import HostPlan
from cleave.settings import Settings
from tests.checkpoints import tiny_checkpoint
from tests.cli.test_chat import chat
from tests.cli.test_status import status
from tests.cluster.launch import Cluster, until

# A worker cannot start once this module's file says so.
FRAGILE = """\
import pathlib, cleave
if pathlib.Path(__file__).with_suffix(".broken").exists():
    raise RuntimeError("broken")
class Same(cleave.LogitsProcessor):
    def apply(self, logits): pass
"""


class Configured(Cluster):
    def command_line(self, command, model, flags):
        return [*command, "serve", "--config", model, *flags]


def test_two_models_with_the_same_weights_share_no_worker(tmp_path):
    folder = str(tiny_checkpoint("llama", tmp_path))
    plan = HostPlan([ModelEntry(Settings(model=folder, served_model_name=[name])) for name in "ab"])
    first, second = ({own.member_key(plan.checkpoint(at).key) for _, own in plan.services(at)} for at in (0, 1))
    assert len(first) == len(second) == 1 and first != second


def test_a_default_model_that_is_not_served_is_refused(monkeypatch):
    monkeypatch.setattr("cleave.cli.serve.start_logging", lambda *_: None)  # it would outlast the test
    result = CliRunner().invoke(main, ["serve", "--model", "./a", "--model", "./b", "--default-model", "c"])
    assert result.exit_code == 1 and "--default-model must be one of ./a, ./b, not c" in result.output


def test_a_model_in_a_crash_loop_leaves_the_others_serving(tmp_path):
    for family in ("llama", "qwen3", "bert"):
        tiny_checkpoint(family, tmp_path / family)
    (tmp_path / "fragile.py").write_text(FRAGILE)
    (tmp_path / "c.yaml").write_text(
        "prefill: 0\nmax-model-len: 100000\n"
        "models:\n- llama\n- {model: qwen3, logits-processors: 'fragile:Same'}\n- bert"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "VLLM_API_KEY": "unread"}
    with Configured(model="c.yaml", cwd=tmp_path, env=env) as cluster:

        def complete(**fields):
            body = {"prompt": "Hi", "max_tokens": 4, "temperature": 0, "logprobs": 0} | fields
            reply = cluster.http.post("/v1/completions", json=body).raise_for_status().json()
            return reply["model"], reply["choices"][0]["logprobs"]["token_logprobs"]

        cluster.wait_for("no effect: VLLM_API_KEY. A key is asked for only with --api-key")
        until(lambda: len(cluster.client.models.list().data) == 3)
        first, second = complete(), complete(model="qwen3")
        assert (first[0], second[0]) == ("llama", "qwen3") and first[1] != second[1]
        assert status(cluster.url).stdout.splitlines()[0] == "llama: ready"
        talk = chat(cluster.url, "--temperature=0", "--max-tokens=6", input="/model\n/model qwen3\nHi\n/model none")
        assert talk.stdout == chat(cluster.url, "--temperature=0", "--max-tokens=6", "--model=qwen3", "Hi").stdout
        assert talk.stdout != chat(cluster.url, "--temperature=0", "--max-tokens=6", "Hi").stdout
        assert re.findall(r"Talking to (\w+)|'(none)' does not exist", talk.stderr) == [
            ("llama", ""),
            ("qwen3", ""),
            ("", "none"),
        ]
        (tmp_path / "fragile.broken").touch()
        os.kill(next(each["pid"] for each in cluster.members("decode") if each["model"] == "qwen3"), signal.SIGKILL)
        cluster.wait_for(r"(?s)(qwen3: The decode \(pid \d+\) [^\n]* restarting it.*){3}")
        assert complete() == first
        whole, one = status(cluster.url), status(cluster.url, "--model", "bert", "--json")
        assert (whole.exit_code, one.exit_code) == (1, 0)
        assert {"llama: ready", "qwen3: not ready", "bert: ready"} == set(whole.stdout.splitlines()[:3])
        assert re.findall(r"(?m)^decode .* (\w+) *$", whole.stdout) == ["llama"]
        assert {each["role"] for each in json.loads(one.stdout)["members"]} == {"gateway", "preprocessor", "prefill"}
        assert cluster.client.embeddings.create(model="bert", input="Hi").model == "bert"
        (tmp_path / "fragile.broken").unlink()
        assert complete(model="qwen3") == second
