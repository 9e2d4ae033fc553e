"""`cleave controller`: the Kubernetes autoscaler in this process."""

import asyncio
import importlib

import click

from cleave.cli.logs import start_logging
from cleave.cli.options import SettingsCommand
from cleave.controller.settings import SHARED, ControllerSettings
from cleave.errors import StartupError


def _run(settings: ControllerSettings) -> None:
    start_logging("controller", settings)
    try:
        # Imported late: the Kubernetes client would add seconds to `cleave --help`.
        asyncio.run(importlib.import_module("cleave.controller.service").run(settings))
    except StartupError as error:
        raise click.ClickException(error.message) from None


command = SettingsCommand(
    "controller",
    "controller",
    "Run the Kubernetes autoscaler for prefill and decode.",
    _run,
    model=ControllerSettings,
    shared=SHARED,
)
