"""`cleave chat` against a running cluster. Reasoning is tested beside the budgets."""

import pytest
from click.testing import CliRunner

from cleave.cli.main import main
from cleave.cli.remote import printable
from tests.cluster.launch import SMOL, free_port

GREEDY = ["--temperature", "0", "--max-tokens", "6"]


def chat(url, *arguments, **options):
    return CliRunner().invoke(main, ["chat", "--url", url, *arguments], catch_exceptions=False, **options)


def answer(cluster, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    reply = cluster.client.chat.completions.create(model=SMOL, messages=messages, temperature=0, max_tokens=6)
    return reply.choices[0].message.content


def test_one_message_is_answered_on_standard_output(cluster):
    done = chat(cluster.url.removeprefix("http://") + "/v1/", *GREEDY, "--system", "Be brief.", "Tell a story.")
    assert (done.exit_code, done.stderr) == (0, "(cut off at the token limit)\n")
    assert done.stdout == answer(cluster, ("system", "Be brief."), ("user", "Tell a story.")) + "\n"


def test_lines_of_input_are_one_conversation_until_it_is_cleared(cluster):
    first = answer(cluster, ("user", "I am Ada."))
    second = answer(cluster, ("user", "I am Ada."), ("assistant", first), ("user", "Who am I?"))
    fresh = answer(cluster, ("user", "Who am I?"))

    done = chat(cluster.url, *GREEDY, input="\ufeffI am Ada.\r\n\r\nWho am I?\n/clear\nWho am I?\n/exit\nUnheard")

    assert done.stdout == f"{first}\n{second}\n{fresh}\n"


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--model", "other"], "does not exist"), (["--temperature", "-1"], "temperature")]
)
def test_the_clusters_refusal_is_shown(cluster, arguments, message):
    done = chat(cluster.url, *arguments, "Hi")
    assert (done.exit_code, message in done.stderr) == (1, True)


def test_no_cluster_is_one_line():
    done = chat(f"http://127.0.0.1:{free_port()}", "Hi")
    assert (done.exit_code, done.stderr.count("\n"), "Is `cleave serve` running?" in done.stderr) == (1, 1, True)


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\x9b\x07\tb\r\n你") == "a\\x1b[2J\\x9b\\x07\tb\n你"
