"""`cleave chat`: a conversation with a running cluster, streamed, with reasoning dimmed."""

import json
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

import click
import httpx
from rich.console import Console

from cleave.cli.remote import address_options, check, connect, find_model, list_models, printable


class ChatSession:
    def __init__(self, client: httpx.Client, system: str | None, fields: dict[str, Any]) -> None:
        self._client = client
        self._fields = fields
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self._answers, self._notes = Console(), Console(stderr=True)
        # Where nothing can be dimmed, reasoning would pass for the answer.
        self._reasoning = self._answers if self._answers.is_terminal else self._notes

    def clear(self) -> None:
        self._turns.clear()

    def choose(self, name: str) -> None:
        """The conversation goes on with that model. Without a name, it only shows the models."""
        models = list_models(self._client)
        if name:
            self._fields["model"] = find_model(name, models)
        if current := self._fields["model"] or next(iter(models), ""):
            others = ", ".join(other for other in models if other != current)
            self.note(printable(f"Talking to {current}." + (f" /model NAME changes to {others}." if others else "")))

    def note(self, text: str) -> None:
        self._notes.out(text, style="dim", highlight=False)

    def say(self, text: str) -> None:
        """Shows the reply as it comes. A turn that fails or is interrupted is forgotten."""
        question = {"role": "user", "content": text}
        answer: list[str] = []
        in_reasoning, finish_reason = False, None
        try:
            with closing(self._choices([*self._opening, *self._turns, question])) as choices:
                for choice in choices:
                    if reasoning := choice["delta"].get("reasoning_content"):
                        self._reasoning.out(printable(reasoning), style="dim", end="", highlight=False)
                        in_reasoning = True
                    if content := choice["delta"].get("content"):
                        if in_reasoning:
                            self._reasoning.out("\n")
                            in_reasoning = False
                        self._answers.out(printable(content), end="", highlight=False)
                        answer.append(content)
                    finish_reason = choice.get("finish_reason") or finish_reason
        finally:
            if in_reasoning or answer:
                (self._reasoning if in_reasoning else self._answers).out()
        if finish_reason is None:
            raise click.ClickException("The reply ended before it was finished.")
        if finish_reason == "length":
            self.note("(cut off at the token limit)")
        self._turns += [question, {"role": "assistant", "content": "".join(answer)}]

    def _choices(self, messages: list[dict[str, str]]) -> Generator[dict[str, Any], None, None]:
        body = json.dumps({**self._fields, "messages": messages, "stream": True})
        headers = {"Content-Type": "application/json"}
        with self._client.stream("POST", "/v1/chat/completions", content=body, headers=headers) as response:
            check(response)
            # Not iter_lines, which also splits at characters such as U+2028 that JSON leaves unescaped.
            rest = b""
            for data in response.iter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        event = json.loads(line.removeprefix(b"data: "))
                        if "error" in event:
                            raise click.ClickException(printable(event["error"]["message"]))
                        yield from event["choices"]


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # importing it gives input() editing and history
    while True:
        try:
            yield input("> ")
        except (EOFError, KeyboardInterrupt):
            click.echo()
            return


def _converse(conversation: ChatSession) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        conversation.choose("")
        conversation.note("Ctrl-C stops a reply, /clear forgets the conversation, and /exit or Ctrl-D leaves.")
    lines = _typed_lines() if interactive else click.open_file("-", encoding="utf-8-sig", errors="replace")
    for line in filter(None, map(str.strip, lines)):
        if line == "/exit":
            return
        if line == "/clear":
            conversation.clear()
            continue
        try:
            if line.split()[0] == "/model":
                conversation.choose(line.removeprefix("/model").strip())
            else:
                conversation.say(line)
        except (KeyboardInterrupt, click.ClickException) as error:
            if not interactive:
                raise
            if isinstance(error, click.ClickException):
                error.show()


@click.command("chat")
@click.argument("message", required=False)
@address_options
@click.option("--model", help="A model's or an adapter's name. Default: the cluster's default model.")
@click.option("--system", help="A system message.")
@click.option("--max-tokens", type=int, help="The most tokens in a reply, its reasoning included.")
@click.option("--temperature", type=float, help="0 always takes the likeliest token. Default: the model's.")
@click.option(
    "--thinking/--no-thinking", "enable_thinking", default=None, help="Default: as the model's template has it."
)
@click.option("--thinking-budget", "reasoning_max_tokens", type=int, help="The most reasoning tokens.")
@click.option("--think-stop-sentence", help="Text that ends the reasoning when the budget cuts it off.")
def command(
    message: str | None,
    url: str,
    api_key: str | None,
    system: str | None,
    think_stop_sentence: str | None,
    **fields: Any,
) -> None:
    """Chat with a running cluster.

    Answers MESSAGE and leaves; without one, reads a message from each line of input, where `/model` shows the models
    and `/model NAME` changes to one. Reasoning is dimmed on a terminal, and goes to standard error otherwise.
    """
    if think_stop_sentence:
        fields["logits_processors_args"] = {"think_stop_sentence": think_stop_sentence}
    with connect(url, api_key, patience=None) as client:
        list_models(client)  # so that a wrong address or key is told before anything is typed
        conversation = ChatSession(client, system, fields)
        if message is None:
            _converse(conversation)
        else:
            conversation.say(message)
