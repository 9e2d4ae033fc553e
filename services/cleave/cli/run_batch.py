"""`cleave run-batch`: its flags, its files and its progress bar."""

import asyncio
import importlib
import logging
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from cleave.cli.host import many_files
from cleave.cli.logs import start_logging
from cleave.cli.options import SettingsCommand
from cleave.cli.remote import connect, printable
from cleave.errors import StartupError, Unavailable
from cleave.offline.batchfile.backend import Backend
from cleave.offline.batchfile.lines import InputFile
from cleave.offline.batchfile.remote import RemoteBackend
from cleave.offline.batchfile.results import OutputFile
from cleave.offline.batchfile.run import BatchRun
from cleave.offline.settings import OFFLINE
from cleave.settings import Settings

log = logging.getLogger(__name__)

_LOG_EVERY = 30  # seconds, where there is no terminal for a bar


def _run(
    settings: Settings, input_file: str, output_file: str, overwrite: bool, max_concurrency: int | None, **remote: Any
) -> None:
    start_logging("run-batch", settings)
    advice = ""  # on how to carry on, once the output file is this run's
    try:
        with many_files(), ExitStack() as held:
            given = held.enter_context(open(sys.stdin.fileno() if input_file == "-" else input_file, "rb"))
            if os.path.isfile(output_file) and os.path.samestat(os.fstat(given.fileno()), os.stat(output_file)):
                raise StartupError("The output file is the input file.")
            source = InputFile(given, input_file)
            total, backend = source.count(), _backend(settings, **remote)
            output = OutputFile(held.enter_context(_open_output(output_file)), output_file, backend.model)
            lines = held.enter_context(closing(source.lines()))
            left = lines if overwrite else output.resume(lines, input_file)
            if (first := next(left, None)) is not None:
                if output.written:
                    log.info("Carrying on at line %d of %s", first.number, input_file)
                backend.load(output.models)
            output.begin()
            if output.lasting:
                advice = f" The same command{' without --overwrite' * overwrite} carries on from here."
            if first is not None:
                run = BatchRun(chain([first], left), output, max_concurrency or backend.concurrency)
                with _progress(output, total) as show:
                    asyncio.run(run.run(backend, show))
            output.finish()
    except Unavailable as error:
        raise click.ClickException(printable(error.message) + advice) from None
    except OSError as error:
        raise click.ClickException(f"{error.filename or output_file}: {error.strerror or error}.") from None
    except sqlite3.Error as error:
        raise click.ClickException(f"Cannot keep the custom_ids in TMPDIR: {error}.") from None
    except KeyboardInterrupt:
        click.echo(f"Interrupted.{advice}", err=True)
        sys.exit(130)
    log.info("%s has all %s results, %s of them errors", output_file, f"{output.written:,}", f"{output.failed:,}")


def _backend(settings: Settings, url: str | None, api_key: str | None, retry_timeout: float) -> Backend:
    if url or (not settings.model and (url := os.environ.get("CLEAVE_URL"))):
        with connect(url, api_key, patience=None) as client:
            headers = {name: value for name, value in client.headers.items() if name == "authorization"}
            return RemoteBackend(str(client.base_url).rstrip("/"), headers, settings.model, retry_timeout)
    if not settings.model:
        raise click.UsageError("Give --model to run a model here, or --url to use a running cluster.")
    # Imported late: with --url, no engine is needed.
    backend: Backend = importlib.import_module("cleave.offline.batchfile.local").LocalBackend(settings)
    return backend


def _open_output(name: str) -> Any:
    if name in ("-", "/dev/stdout"):
        return open(sys.stdout.fileno(), "wb", closefd=False)
    return open(name, "a+b" if os.path.isfile(name) or not os.path.exists(name) else "ab")


@contextmanager
def _progress(output: OutputFile, total: int | None) -> Iterator[Callable[[], None]]:
    console, logged = Console(stderr=True), time.monotonic()
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[failed]:,} errors")
    shown = console.is_terminal
    with Progress(*columns, console=console, disable=not shown, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("Answering", total=total, completed=output.written, failed=output.failed)

        def show() -> None:
            nonlocal logged
            if shown:
                bar.update(task, completed=output.written, failed=output.failed)
            elif time.monotonic() - logged >= _LOG_EVERY:
                logged = time.monotonic()
                log.info("%d of %s lines are answered, %d with errors", output.written, total or "?", output.failed)

        yield show


command = SettingsCommand(
    "run-batch",
    "run-batch",
    "Answer a file of requests in OpenAI's batch format, with --model in this process or with --url through a "
    "cluster. A run that was stopped carries on where its output file ends.",
    _run,
    shared=(*OFFLINE, "log_format", "log_level"),
)
command.params[:0] = [
    click.Option(["-i", "--input-file"], metavar="FILE", required=True, help="A request on each line; - is stdin."),
    click.Option(["-o", "--output-file"], metavar="FILE", required=True, help="A result on each line; - is stdout."),
    click.Option(["--overwrite"], is_flag=True, help="Start again, whatever the output file holds."),
    click.Option(["--url"], help="A running cluster's address. --model is then for the lines that name none."),
    click.Option(["--api-key"], envvar="CLEAVE_API_KEY", help="A key that the cluster accepts."),
    click.Option(
        ["--retry-timeout"],
        type=click.FloatRange(0),
        metavar="SECONDS",
        default=600,
        help="How long the cluster may be away before the run stops. Default: 600.",
    ),
    click.Option(
        ["--max-concurrency"],
        type=click.IntRange(1),
        metavar="N",
        help="Lines at once. Default: twice --max-num-seqs, or 64 with --url.",
    ),
]
