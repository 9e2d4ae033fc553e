"""Opens the tiers that a worker's settings ask for."""

import logging
from contextlib import AsyncExitStack, ExitStack

from cleave.checkpoint.progress import readable
from cleave.errors import StartupError
from cleave.kv.manager import KVCacheManager
from cleave.kv.sources.base import BlockSource
from cleave.kv.tiers.base import Tier
from cleave.kv.tiers.disk import DiskTier
from cleave.kv.tiers.host import HostTier
from cleave.kv.tiers.writer import TierWriter
from cleave.settings import Settings

log = logging.getLogger(__name__)


def open_tiers(
    settings: Settings, kv: KVCacheManager, fingerprint: str, held: ExitStack | AsyncExitStack
) -> list[BlockSource]:
    """Nearest first. They close with `held`, after the engine's last step and all fetches."""
    tiers: list[Tier] = []
    if settings.kv_host_bytes and settings.device == "gpu":
        _check("--kv-host-bytes", settings.kv_host_bytes, settings, kv)
        tiers.append(HostTier(kv.memory, settings.kv_host_bytes))
        if settings.kv_host_bytes <= (pool := kv.total * kv.memory.block_bytes):
            log.warning(
                "--kv-host-bytes gains little unless it exceeds the KV pool's %s, of which it keeps copies.",
                readable(pool),
            )
    if settings.kv_disk_dir is not None:
        _check("--kv-disk-bytes", settings.kv_disk_bytes, settings, kv)
        tiers.append(DiskTier(kv.memory, fingerprint, settings.kv_disk_dir, settings.kv_disk_bytes))
    for tier in tiers:
        held.callback(tier.close)
        kv.listen(writer := TierWriter(kv, tier))
        held.callback(writer.close)
    return [*tiers]


def _check(flag: str, limit: int, settings: Settings, kv: KVCacheManager) -> None:
    if not settings.enable_prefix_caching:
        raise StartupError("--kv-host-bytes and --kv-disk-dir extend the prefix cache, which is turned off.")
    if limit < (least := 2 * kv.memory.block_bytes):
        raise StartupError(f"{flag} must be at least {readable(least)}, which is two of this model's KV blocks.")
