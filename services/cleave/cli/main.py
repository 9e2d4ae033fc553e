"""The `cleave` command. Each subcommand is imported only when it is asked for."""

import importlib

import click

from cleave.cli.host import provide_home
from cleave.settings import MODEL_SERVICES, SERVICES

_MODULES = ("serve", "chat", "run-batch", "status", "bench", "controller")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_MODULES, *SERVICES]

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in ("serve", "run-batch", *MODEL_SERVICES):
            provide_home()
        return super().resolve_command(ctx, args)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None = None
        if cmd_name in SERVICES:
            command = importlib.import_module("cleave.cli.service").command_for(cmd_name)
        elif cmd_name in _MODULES:
            command = importlib.import_module(f"cleave.cli.{cmd_name.replace('-', '_')}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="cleave-serve")
def main() -> None:
    """An LLM server that runs prefill and decode in separate workers."""
