"""`cleave gateway`, `cleave decode` and the like: one service in this process."""

import asyncio
import contextlib
import importlib
import os
import socket
import sys
import threading
import traceback
from functools import partial

import click
import uvloop

from cleave.cli.host import many_files
from cleave.cli.logs import report_workers, start_logging
from cleave.cli.options import SettingsCommand
from cleave.cli.stall import STALLED_AFTER, Stall
from cleave.cluster.preflight import check_redis
from cleave.errors import CleaveError, StartupError
from cleave.settings import WORKERS, Settings
from cleave.telemetry.probes import serve_probes
from cleave.telemetry.tracing import export_traces

_HELP = {
    "gateway": "Run a gateway: the HTTP and gRPC APIs.",
    "preprocessor": "Run a preprocessor: chat templates, tokenizing and images.",
    "postprocessor": "Run a postprocessor: budgets, detokenizing, stops and parsers.",
    "prefill": "Run a prefill worker: prompts and pooling.",
    "decode": "Run a decode worker: sampling.",
}


def command_for(role: str) -> click.Command:
    command = SettingsCommand(role, role, _HELP[role], partial(_run, role))
    # `cleave serve` sends the settings over this socket, which keeps secrets out of `ps`, and hears why a start failed.
    command.params.append(click.Option(["--launcher-socket"], type=int, hidden=True))
    return command


def _run(role: str, settings: Settings, launcher_socket: int | None) -> None:
    launcher = None if launcher_socket is None else socket.socket(fileno=launcher_socket).makefile("rwb", 0)
    if launcher is not None:
        settings = Settings.model_validate_json(launcher.readline())
        threading.Thread(target=_end_with, args=[launcher], name="launcher", daemon=True).start()
    start_logging(role, settings)
    try:
        if role != "gateway" and not settings.model:
            raise StartupError("--model is needed: a Hugging Face model id, or a folder.")
        # The processes of `cleave serve` share their settings, and only one can have the port.
        metrics_port = settings.metrics_port if launcher is None or role == "gateway" else None
        model = "" if role == "gateway" else settings.deployment_name
        with (
            contextlib.suppress(KeyboardInterrupt),
            many_files(),
            serve_probes(role, settings.bind_host, metrics_port, model=model),
            export_traces(role, settings.otlp_traces_endpoint),
        ):
            loaded = threading.Event()
            if launcher is None:  # or else the launcher sees to all this
                asyncio.run(check_redis(settings))
                if role != "gateway":
                    settings = importlib.import_module("cleave.adapters.named").with_adapters(settings)
                if role in WORKERS:
                    settings = _allot(role, settings)
                    threading.Thread(target=_end_if_hung, args=[role, loaded], name="stall", daemon=True).start()
            uvloop.run(_serve(role, settings, loaded))
    except CleaveError as error:  # also a GPU's, such as running out of memory under the weights
        if launcher is None:
            raise click.ClickException(error.message) from None
        launcher.write(error.message.encode())
        sys.exit(1)


async def _serve(role: str, settings: Settings, loaded: threading.Event) -> None:
    asyncio.get_running_loop().call_soon(loaded.set)  # a service loads its model before it first yields to the loop
    await importlib.import_module(f"cleave.{role}.service").run(settings)


def _end_if_hung(role: str, loaded: threading.Event) -> None:
    stall = Stall(os.getpid())
    while not loaded.wait(1):
        if stall.look():
            place = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])[-1]
            click.ClickException(
                f"The {role} did not start: it hung at {place.filename}:{place.lineno}, "
                f"with no computing, reading or writing for {STALLED_AFTER} s."
            ).show()
            os._exit(1)


def _allot(role: str, given: Settings) -> Settings:
    # Imported here, as a gateway or a postprocessor would wait for it in vain.
    from cleave.checkpoint.source import open_checkpoint
    from cleave.resources.allotment import allot

    (worker,) = allot(given, open_checkpoint(given, weights=False), [given.tensor_parallel_size])
    report_workers(given, [(role, worker)])
    open_checkpoint(worker, weights=True)  # a slow download could look like a hang, and has timeouts of its own
    return worker


def _end_with(launcher: socket.SocketIO) -> None:
    """The kernel does this only on Linux, and not for a Python that has capabilities, such as to listen on port 80."""
    with contextlib.suppress(OSError):
        launcher.read()
    os._exit(1)
