"""`cleave controller`: the Kubernetes autoscaler in this process."""

import asyncio
import importlib

from cleave.cli.logs import start_logging
from cleave.cli.options import SettingsCommand
from cleave.controller.settings import SHARED, ControllerSettings


def _run(settings: ControllerSettings) -> None:
    start_logging("controller", settings)
    # Imported late: the Kubernetes client would add seconds to `cleave --help`.
    asyncio.run(importlib.import_module("cleave.controller.service").run(settings))


command = SettingsCommand(
    "controller",
    "controller",
    "Run the Kubernetes autoscaler for prefill and decode.",
    _run,
    model=ControllerSettings,
    shared=SHARED,
)
