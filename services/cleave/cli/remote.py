"""What the commands that talk to a running cluster share: finding it, its errors, and showing its text safely."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import click
import httpx

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def address_options(command: Callable[..., None]) -> Callable[..., None]:
    url = click.option(
        "--url", default="http://127.0.0.1:8000", envvar="CLEAVE_URL", show_default=True, help="The cluster's address."
    )
    key = click.option(
        "--api-key",
        "--admin-api-key",
        envvar=["CLEAVE_API_KEY", "CLEAVE_ADMIN_API_KEY"],
        help="A key that the cluster accepts.",
    )
    return url(key(command))


def printable(text: str) -> str:
    """Spells out the control characters that a terminal would obey. Tabs and line ends stay."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


@contextmanager
def connect(url: str, api_key: str | None, *, patience: float | None) -> Iterator[httpx.Client]:
    """Takes the address with or without its scheme and /v1. `patience` is the seconds that a read may take."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    api_key = (api_key or "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise click.BadParameter("a key is printable ASCII.", param_hint="--api-key")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=httpx.Timeout(10, read=patience)) as client:
            yield client
    except httpx.InvalidURL as error:
        raise click.BadParameter(str(error), param_hint="--url") from None
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise click.ClickException(f"Cannot reach {url}: {error}. Is `cleave serve` running? See --url.") from None
    except httpx.HTTPError as error:
        raise click.ClickException(f"The connection to {url} failed: {error}") from None


def check(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} answered {response.status_code} {response.reason_phrase}. Is it a Cleave cluster?"
    raise click.ClickException(printable(message) + (" See --api-key." if response.status_code == 401 else ""))


def get_list(client: httpx.Client, path: str, field: str) -> list[dict[str, Any]]:
    response = client.get(path, timeout=30)
    check(response)
    try:
        return list(response.json()[field])
    except (ValueError, LookupError, TypeError):
        raise click.ClickException(f"{response.url} does not answer as a Cleave cluster does.") from None


def list_models(client: httpx.Client) -> dict[str, str]:
    """Each name, the default first, with its base model if it is an adapter's."""
    return {model["id"]: model.get("parent") or "" for model in get_list(client, "/v1/models", "data")}


def find_model(name: str, models: Collection[str]) -> str:
    if name not in models:
        known = ", ".join(models) or "none yet"
        raise click.ClickException(printable(f"The model {name!r} does not exist. This server has {known}."))
    return name
