"""`cleave serve`: checks what can be checked, fetches the model, and hands over to the launcher."""

import asyncio
import json
import logging
import secrets
import shlex
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from cleave.checkpoint.pin import Pin
from cleave.checkpoint.source import Checkpoint, open_checkpoint
from cleave.cli.host import many_files
from cleave.cli.launcher import REDIS_WAIT, Launcher
from cleave.cli.logs import report_workers, start_logging
from cleave.cli.options import SettingsCommand
from cleave.cli.version import Services, Version
from cleave.cluster.preflight import check_redis
from cleave.errors import StartupError
from cleave.resources.allotment import allot
from cleave.rpc.server import check_port
from cleave.settings import WORKERS, Settings
from cleave.v1.cluster_pb2 import Member

log = logging.getLogger(__name__)


def _serve(settings: Settings) -> None:
    began = time.monotonic()
    start_logging("serve", settings)
    with many_files(), _private_folder() as folder:
        _check(settings)
        if settings.redis_url is not None:
            asyncio.run(check_redis(settings, wait=REDIS_WAIT))
        elif settings.cluster_secret is None:  # with a Redis of the user's, services started by hand may join
            settings = settings.model_copy(update={"cluster_secret": secrets.token_urlsafe(32)})
        checkpoint = open_checkpoint(settings, weights=False, progress=True)
        services = _plan(settings, checkpoint)
        pin = Pin(settings, Path(folder))
        with closing(Version(settings.model, pin, partial(_plan, settings))) as version:
            launcher = Launcher(settings, version, version.pinned(services), Path(folder))
            asyncio.run(launcher.run(partial(_greet, settings, checkpoint, began)))


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="cleave-", ignore_cleanup_errors=True)
    except OSError as error:
        raise StartupError(f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR.") from None


def _check(settings: Settings) -> None:
    if not settings.model:
        raise StartupError("--model is needed: a Hugging Face model id, or a folder.")
    check_port(settings.host, settings.port, "--host and --port")
    check_port(settings.host, settings.grpc_port or 0, "--grpc-port")
    if settings.bind_port or (settings.kv_port and settings.prefill > 1):
        raise StartupError("--bind-port and --kv-port name one process's port, and `cleave serve` starts several.")


def _plan(settings: Settings, checkpoint: Checkpoint) -> Services:
    """The services behind the gateway. Refuses a model that does not fit, whether or not its weights are here yet."""
    counts = _counts(settings, checkpoint)
    workers = _workers(settings, checkpoint, counts)
    report_workers(settings, workers)
    log.info("Starting %s", ", ".join(f"{count} {role}" for role, count in counts.items() if count))
    return [(role, settings) for role in ("preprocessor", "postprocessor") for _ in range(counts[role])] + workers


def _counts(settings: Settings, checkpoint: Checkpoint) -> dict[str, int]:
    generates = checkpoint.config.generates
    if not generates and not settings.prefill:
        raise StartupError(f"{settings.model} only embeds, which takes a prefill worker: raise --prefill.")
    return {
        "preprocessor": settings.preprocessors,
        "prefill": settings.prefill,
        "decode": settings.decode if generates else 0,
        "postprocessor": settings.postprocessors if generates else 0,
    }


def _workers(settings: Settings, checkpoint: Checkpoint, counts: dict[str, int]) -> list[tuple[str, Settings]]:
    roles = [role for role in WORKERS for _ in range(counts[role])]
    own = {"prefill": settings.prefill_tensor_parallel_size, "decode": settings.decode_tensor_parallel_size}
    sizes = [own[role] or settings.tensor_parallel_size for role in roles]
    return list(zip(roles, allot(settings, checkpoint, sizes), strict=True))


def _greet(settings: Settings, checkpoint: Checkpoint, began: float, gateway: Member) -> None:
    if not checkpoint.config.generates:
        route, body = "embeddings", json.dumps({"input": "Hello!"})
    else:
        route, body = "chat/completions", json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    url = gateway.http_url.replace("//0.0.0.0:", "//127.0.0.1:")
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    click.echo(
        f"\nCleave is ready in {time.monotonic() - began:.0f} s: {settings.model_names[0]} at {url} "
        f"(gRPC {gateway.peer.address}). Try:\n\n"
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} \\\n    -d {shlex.quote(body)}\n"
    )


command = SettingsCommand("serve", None, "Start a whole cluster on this host, one process per service.", _serve)
