"""`cleave status`: whether a running cluster is serving, and what each of its members is doing."""

import json
from collections.abc import Mapping
from typing import Any

import click
import httpx
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cleave.cli.remote import address_options, connect, find_model, get_list, list_models, printable
from cleave.settings import SERVICES


def _readiness(client: httpx.Client, models: Mapping[str, str]) -> dict[str, bool]:
    """An adapter is as ready as its base model."""
    bases = {parent or name for name, parent in models.items()}
    ready = {base: client.get("/health", params={"model": base}).is_success for base in bases}
    return {name: ready[parent or name] for name, parent in models.items()}


def _of_model(members: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    """With the gateways. Members bear only their deployment's name, so under another of its names all are shown."""
    own = [member for member in members if member.get("model", name) == name]
    return own if any("model" in member for member in own) else members


def _heading(name: str, parent: str, ready: bool) -> Text:
    state = Text("ready", "green") if ready else Text("not ready", "red")
    return Text.assemble(printable(f"{name} (an adapter of {parent})" if parent else name), ": ", state)


def _table(members: list[dict[str, Any]]) -> Table:
    numbers = ("pid", "requests", "blocks held", "cached", "total", "sent", "received")
    names = (Column(name, overflow="fold") for name in ("role", "state", "host"))
    table = Table(*names, *(Column(name, justify="right", no_wrap=True) for name in numbers), box=None, pad_edge=False)
    blocks = (f"blocks_{name}" for name in ("held", "cached", "total", "sent", "received"))
    fields: tuple[str, ...] = ("role", "state", "host", "pid", "requests", *blocks)
    if len({member["model"] for member in members if "model" in member}) > 1:
        table.add_column("model", overflow="fold")
        fields += ("model",)
    order = {role: place for place, role in enumerate(SERVICES)}
    for member in sorted(members, key=lambda member: (member.get("model", ""), order.get(member["role"], len(order)))):
        cells = (Text(printable(str(member.get(field, "")))) for field in fields)
        table.add_row(*cells, style=None if member["state"] == "ready" else "yellow")
    return table


@click.command("status")
@address_options
@click.option("--model", help="Only this model, with its members.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(url: str, api_key: str | None, model: str | None, as_json: bool) -> None:
    """Show a running cluster's models, the default first, and its members with their load.

    Exits with 1 unless each model that is shown would serve a request.
    """
    with connect(url, api_key, patience=30) as client:
        members, models = get_list(client, "/v1/cluster", "members"), list_models(client)
        if model is not None:
            models = {model: models[find_model(model, models)]}
            members = _of_model(members, models[model] or model)
        states = _readiness(client, models)
    ready = bool(states) and all(states.values())
    if as_json:
        serving = [name for name in models if states[name]]
        view = {"ready": ready, "models": list(models), "ready_models": serving, "members": members}
        click.echo(json.dumps(view, indent=2))
    else:
        console = Console()
        if not console.is_terminal:
            console.width = 400  # a row stays one line for grep
        headings = [_heading(name, parent, states[name]) for name, parent in models.items()]
        console.print(*headings or [_heading("No model", "", False)], _table(members), sep="\n")
        for member in members:
            if problem := member.get("problem"):
                console.print(Text(printable(f"{member['id']} is {member['state']}. {problem}"), "yellow"))
    if not ready:
        raise SystemExit(1)
