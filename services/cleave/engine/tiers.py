"""Gives an engine that has no service around it, and so no event loop, the KV of its tiers."""

import asyncio
import weakref
from collections.abc import Callable
from threading import Thread

from cleave.engine.fetches import Fetches
from cleave.engine.paged import PagedEngine
from cleave.kv.sources.fetcher import BlockFetcher
from cleave.kv.tiers.opening import open_tiers
from cleave.settings import Settings


def tier_fetches(settings: Settings, engine: PagedEngine, wake: Callable[[], None]) -> Fetches | None:
    """None without tiers. They run on a loop of their own, which ends when the engine is closed or dropped."""
    if not (sources := open_tiers(settings, engine.kv, engine.fingerprint, engine.held)):
        return None

    async def make() -> BlockFetcher:
        return BlockFetcher(sources, settings.block_size, wake)

    loop = asyncio.new_event_loop()
    Thread(target=_run, args=(loop,), name="kv fetches", daemon=True).start()
    engine.held.callback(weakref.finalize(engine, loop.call_soon_threadsafe, loop.stop))
    fetcher = asyncio.run_coroutine_threadsafe(make(), loop).result()
    engine.held.callback(lambda: asyncio.run_coroutine_threadsafe(fetcher.close(), loop).result())
    return Fetches(settings, engine, fetcher)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
