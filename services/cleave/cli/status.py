"""`cleave status`: whether a running cluster is serving, and what each of its members is doing."""

import json
from typing import Any

import click
import httpx
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cleave.cli.remote import address_options, check, connect, printable
from cleave.settings import SERVICES


def _get(client: httpx.Client, path: str, field: str) -> list[dict[str, Any]]:
    response = client.get(path)
    check(response)
    try:
        return list(response.json()[field])
    except (ValueError, LookupError, TypeError):
        raise click.ClickException(f"{response.url} does not answer as a Cleave cluster does.") from None


def _table(members: list[dict[str, Any]]) -> Table:
    numbers = ("pid", "requests", "blocks held", "cached", "total", "sent", "received")
    names = (Column(name, overflow="fold") for name in ("role", "state", "host"))
    table = Table(*names, *(Column(name, justify="right", no_wrap=True) for name in numbers), box=None, pad_edge=False)
    blocks = (f"blocks_{name}" for name in ("held", "cached", "total", "sent", "received"))
    fields = ("role", "state", "host", "pid", "requests", *blocks)
    order = {role: place for place, role in enumerate(SERVICES)}
    for member in sorted(members, key=lambda member: order.get(member["role"], len(order))):
        cells = (Text(printable(str(member.get(field, "")))) for field in fields)
        table.add_row(*cells, style=None if member["state"] == "ready" else "yellow")
    return table


@click.command("status")
@address_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(url: str, api_key: str | None, as_json: bool) -> None:
    """Show a running cluster's members and their load.

    Exits with 1 unless the cluster would serve a request.
    """
    with connect(url, api_key, patience=30) as client:
        members = _get(client, "/v1/cluster", "members")
        models = [model["id"] for model in _get(client, "/v1/models", "data")]
        ready = client.get("/health").is_success
    if as_json:
        click.echo(json.dumps({"ready": ready, "models": models, "members": members}, indent=2))
    else:
        console = Console()
        if not console.is_terminal:
            console.width = 400  # a row stays one line for grep
        state = Text("ready", "green") if ready else Text("not ready", "red")
        console.print(Text.assemble(printable(", ".join(models)) or "No model", ": ", state), _table(members), sep="\n")
        for member in members:
            if problem := member.get("problem"):
                console.print(Text(printable(f"{member['id']} is {member['state']}. {problem}"), "yellow"))
    if not ready:
        raise SystemExit(1)
