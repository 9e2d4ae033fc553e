"""`cleave serve`: checks what can be checked, fetches the models, and hands over to the launcher."""

import asyncio
import json
import os
import secrets
import shlex
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import click

from cleave.checkpoint.pin import Pin
from cleave.checkpoint.source import Checkpoint
from cleave.cli.host import many_files
from cleave.cli.launcher import REDIS_WAIT, Launcher
from cleave.cli.lineup import ModelEntry
from cleave.cli.logs import start_logging
from cleave.cli.options import SettingsCommand
from cleave.cli.plan import HostPlan, about
from cleave.cli.version import Version
from cleave.cluster.preflight import check_redis
from cleave.errors import StartupError
from cleave.migration.variables import report_variables
from cleave.rpc.server import check_port
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Member


def _serve(entries: list[ModelEntry]) -> None:
    began, settings = time.monotonic(), entries[0].settings
    start_logging("serve", settings)
    report_variables(os.environ)
    with many_files(), _private_folder() as folder, ExitStack() as held:
        _check(settings, entries)
        if settings.redis_url is not None:
            asyncio.run(check_redis(settings, wait=REDIS_WAIT))
        elif settings.cluster_secret is None:  # with a Redis of the user's, services started by hand may join
            settings = settings.changed(cluster_secret=secrets.token_urlsafe(32))
        plan, models = HostPlan(entries), {}
        for at, entry in enumerate(plan.entries):
            with about(entry, entries):
                pin = Pin(entry.settings, Path(folder))
            version = held.enter_context(closing(Version(entry.name, pin, partial(plan.again, at))))
            models[version] = version.pinned(plan.services(at))
        asyncio.run(Launcher(settings, models, Path(folder)).run(partial(_greet, settings, plan, began)))


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="cleave-", ignore_cleanup_errors=True)
    except OSError as error:
        raise StartupError(f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR.") from None


def _check(settings: Settings, entries: list[ModelEntry]) -> None:
    if not all(entry.settings.model for entry in entries):
        raise StartupError("--model is needed: a Hugging Face model id, or a folder.")
    names = [name for entry in entries for name in entry.settings.model_names]
    if settings.redis_url is None and settings.default_model not in names:  # with the user's Redis, it may join later
        raise StartupError(f"--default-model must be one of {', '.join(names)}, not {settings.default_model}.")
    check_port(settings.host, settings.port, "--host and --port")
    check_port(settings.host, settings.grpc_port or 0, "--grpc-port")
    kv_ports = [own.kv_port for entry in entries if (own := entry.settings).kv_port for _ in range(own.prefill)]
    if any(entry.settings.bind_port for entry in entries) or len(set(kv_ports)) < len(kv_ports):
        raise StartupError("--bind-port and --kv-port name one process's port, and `cleave serve` starts several.")


def _example(checkpoint: Checkpoint) -> tuple[str, object]:
    if checkpoint.config.generates:
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    if checkpoint.classifier and len(checkpoint.classifier.labels) == 1:
        return "/v1/rerank", {"query": "Who purrs?", "documents": ["Dogs bark.", "Cats purr."]}
    return "/classify" if checkpoint.classifier else "/v1/embeddings", {"input": "Hello!"}


def _greet(settings: Settings, plan: HostPlan, began: float, gateway: Member) -> None:
    route, body = _example(plan.checkpoint(0))
    url = gateway.http_url.replace("//0.0.0.0:", "//127.0.0.1:")
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    names = [entry.name for entry in plan.entries]
    served = ", ".join(
        f"{name} (the default)" if names[1:] and name == settings.default_model else name for name in names
    )
    click.echo(
        f"\nCleave is ready in {time.monotonic() - began:.0f} s: {served} at {url} "
        f"(gRPC {gateway.peer.address}). Try:\n\n"
        f"  curl {url}{route} -H 'Content-Type: application/json'{key} \\\n    -d {shlex.quote(json.dumps(body))}\n"
    )


command = SettingsCommand(
    "serve",
    None,
    "Start a whole cluster on this host, one process per service. Repeat --model for several models.",
    _serve,
    several=True,
)
