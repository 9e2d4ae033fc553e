"""`cleave bench`: measures any OpenAI endpoint."""

import dataclasses
import json
import random
from pathlib import Path

import click
import uvloop
from rich.console import Console
from rich.table import Table

from cleave.bench.client import Endpoint, EndpointError, Trace, play
from cleave.bench.figures import Figures, Targets, summarize
from cleave.bench.workloads import WORKLOADS, Arrival, poisson

_ROWS = {
    "requests": ("requests", 1, 0),
    "failed": ("failed", 1, 0),
    "total_time": ("total time (s)", 1, 2),
    "tokens_per_second": ("new tokens/s, all together", 1, 1),
    "decode_tokens_per_second": ("tokens/s of one stream", 1, 1),
    "first_token_median": ("TTFT, median (ms)", 1000, 0),
    "first_token_p99": ("TTFT, p99 (ms)", 1000, 0),
    "gap_median": ("ITL, median (ms)", 1000, 1),
    "gap_p99": ("ITL, p99 (ms)", 1000, 1),
    "gap_longest": ("ITL, longest (ms)", 1000, 1),
    "goodput": ("goodput (requests/s)", 1, 2),
}
_COUNT = click.IntRange(min=1)
_POSITIVE = click.FloatRange(min=0, min_open=True)


def _output(_: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Refuses now what would fail after the run."""
    if path is not None and not path.parent.is_dir():
        raise click.BadParameter(f"the folder {path.parent} does not exist.")
    if path is not None and option.name == "plot" and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter("the name must end in .png, .svg or .pdf.")
    return path


@click.command("bench", context_settings={"show_default": True})
@click.argument("workloads", nargs=-1, type=click.Choice([*WORKLOADS, "poisson"], case_sensitive=False))
@click.option("--url", default="http://127.0.0.1:8000", envvar="CLEAVE_URL", help="The server.")
@click.option("--model", help="The model's name. Default: the first that the server lists.")
@click.option("--api-key", envvar="CLEAVE_API_KEY", help="The server's key.")
@click.option("--rate", type=_POSITIVE, default=1.0, help="poisson: requests a second.")
@click.option("--requests", type=_COUNT, default=32, help="poisson: how many.")
@click.option("--prompt-tokens", type=_COUNT, default=128, help="poisson: tokens in each prompt.")
@click.option("--new-tokens", type=_COUNT, default=64, help="poisson: tokens in each reply.")
@click.option(
    "--first-token-target", type=_POSITIVE, default=Targets.ttft, help="Goodput: the TTFT allowed, in seconds."
)
@click.option("--per-token-target", type=_POSITIVE, default=Targets.per_token, help="Goodput: mean seconds allowed.")
@click.option("--seed", type=int, help="Repeats the prompts and arrivals, which a server may then have cached.")
@click.option("--json", "report", type=click.Path(dir_okay=False, path_type=Path), callback=_output, help="Figures.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), callback=_output, help="An ITL plot.")
def command(
    workloads: tuple[str, ...],
    url: str,
    model: str | None,
    api_key: str | None,
    rate: float,
    requests: int,
    prompt_tokens: int,
    new_tokens: int,
    first_token_target: float,
    per_token_target: float,
    seed: int | None,
    report: Path | None,
    plot: Path | None,
) -> None:
    """Measure any OpenAI endpoint. Default: single and batch.

    \b
    single   one request of 32 prompt tokens and 96 new ones
    batch    16 at once, 128 / 64
    mixed    4 streams of 32 / 200, while 3 prompts of 1536 arrive
    long     one of 4096 / 64
    poisson  random arrivals at --rate
    """
    endpoint, chance = Endpoint(url, model, api_key), random.Random(seed)
    arrivals = WORKLOADS | {"poisson": poisson(rate, requests, prompt_tokens, new_tokens, chance)}
    _play(endpoint, "the warm-up", [Arrival(0, 8, 4)], chance)
    runs = {name: _play(endpoint, name, arrivals[name], chance) for name in workloads or ("single", "batch")}
    figures = {name: summarize(traces, Targets(first_token_target, per_token_target)) for name, traces in runs.items()}
    Console().print(_table(figures))
    if report is not None:
        report.write_text(json.dumps({name: dataclasses.asdict(each) for name, each in figures.items()}, indent=2))
    if plot is not None:
        from cleave.bench.plot import plot_itl  # matplotlib takes a second to import

        plot_itl(runs, plot)


def _play(endpoint: Endpoint, name: str, arrivals: list[Arrival], chance: random.Random) -> list[Trace]:
    click.echo(f"Running {name}", err=True)
    try:
        traces = uvloop.run(play(endpoint, arrivals, chance))
    except EndpointError as error:
        raise click.ClickException(str(error)) from None
    errors = [trace.error for trace in traces if trace.error]
    if len(errors) == len(traces):
        raise click.ClickException(f"Every request of {name} failed: {errors[0]!r}")
    if errors:
        click.echo(f"{len(errors)} requests failed, the first with: {errors[0]!r}", err=True)
    return traces


def _table(figures: dict[str, Figures]) -> Table:
    table = Table("", box=None)
    for name in figures:
        table.add_column(name, justify="right")
    columns = [dataclasses.asdict(each) for each in figures.values()]
    for field, (label, scale, digits) in _ROWS.items():
        table.add_row(label, *(f"{column[field] * scale:.{digits}f}" for column in columns))
    return table
