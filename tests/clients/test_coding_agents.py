"""Codex CLI and Claude Code each finish a tool loop, with telemetry and updates off and a home folder of their own."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.cluster.launch import until
from tests.gateway.actor import KEY, acting, call

pytestmark = [pytest.mark.clients, pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")]

CONTEXT, BLOCK = 65_536, 16
# Codex offers its patch tool, a custom one, only to the models that it knows by name.
KNOWN_TO_CODEX = "gpt-5.5"
CODEX_CONFIG = """
model_provider = "cleave"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false

[model_providers.cleave]
name = "Cleave"
base_url = "{url}/v1"
env_key = "CLEAVE_API_KEY"
"""


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npm")
    names = ["@openai/codex@0.177.3", "@anthropic-ai/claude-code@2.1.358"]
    subprocess.run(
        ["npm", "install", "--prefix", folder, "--no-audit", "--no-fund", "--ignore-scripts", *names], check=True
    )
    yield folder / "node_modules"
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    with acting(tmp_path_factory.mktemp("actor"), CONTEXT, "--served-model-name", KNOWN_TO_CODEX) as cluster:
        yield cluster


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def agent(actor, home, packages, tmp_path):
    """Runs an agent for two turns, of which the second must come from the prefix cache, and gives its events."""
    (tmp_path / "word.txt").write_text("PELICAN")

    def agent(program, *arguments, **variables):
        before = len(actor.log)
        ended = subprocess.run(
            ["node", packages / program, *arguments],
            cwd=tmp_path,
            env={"PATH": os.environ["PATH"], "HOME": str(home), **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr

        def turns():
            return re.findall(r"POST .* 200 .* prompt_tokens=(\d+)(?: cached_tokens=(\d+))?", actor.log[before:])

        until(lambda: len(turns()) > 1, 10, lambda: ended.stdout + actor.log[before:])
        (first, _), (second, cached) = turns()
        print(f"{first} prompt tokens, then {second} with {cached} from the cache")
        assert int(cached or 0) >= int(first) - BLOCK
        return list(map(json.loads, ended.stdout.splitlines()))

    return agent


@pytest.fixture
def codex(actor, agent, home):
    """Gives the items that it completed, by their types."""
    (home / "config.toml").write_text(CODEX_CONFIG.format(url=actor.url))

    def codex(model):
        flags = "--strict-config", "--json", "--skip-git-repo-check", "--sandbox", "workspace-write", "--model", model
        events = agent("@openai/codex/bin/codex.js", "exec", *flags, "Go.", CODEX_HOME=str(home), CLEAVE_API_KEY=KEY)
        return {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}

    return codex


def test_codex_runs_a_command_and_then_answers(actor, codex):
    actor.script(call("exec_command", cmd="cat word.txt"), "It is a bird.")
    items = codex("actor")
    assert "PELICAN" in items["command_execution"]["aggregated_output"]
    assert items["agent_message"]["text"] == "It is a bird."


def test_codex_applies_a_patch_from_its_custom_tool(actor, codex, tmp_path):
    actor.script(call("apply_patch", input='*** Begin Patch\n*** Add File: new.txt\n+"é"\n*** End Patch\n'), "Done.")
    assert codex(KNOWN_TO_CODEX)["agent_message"]["text"] == "Done."
    assert (tmp_path / "new.txt").read_text() == '"é"\n'


def test_claude_code_thinks_reads_a_file_and_then_answers(actor, agent, tmp_path):
    actor.script("Hm.</think>" + call("Read", file_path=str(tmp_path / "word.txt")), "So.</think>It is a bird.")
    events = agent(
        "@anthropic-ai/claude-code/cli-wrapper.cjs",
        *("--print", "Go.", "--output-format", "stream-json", "--verbose"),
        ANTHROPIC_BASE_URL=actor.url,
        ANTHROPIC_AUTH_TOKEN=KEY,
        ANTHROPIC_MODEL="actor",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )
    (result,) = (event for event in events if event["type"] == "user")
    assert "PELICAN" in result["message"]["content"][0]["content"]
    assert (events[-1]["result"], events[-1]["num_turns"]) == ("It is a bird.", 2)
