"""Ends a request's work when its client leaves."""

import asyncio
from collections.abc import Awaitable

from starlette.requests import ClientDisconnect
from starlette.types import Receive


async def while_connected(receive: Receive, serve: Awaitable[None]) -> None:
    """Cancels `serve` as soon as the client leaves, lets it give back what it holds, and raises ClientDisconnect."""
    serving = asyncio.ensure_future(serve)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        serving.cancel()

    watching = asyncio.create_task(watch())
    try:
        await serving
    except asyncio.CancelledError:
        if not watching.done():
            raise
        raise ClientDisconnect from None
    finally:
        watching.cancel()
