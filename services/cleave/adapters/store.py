"""Finds an adapter's files, and keeps a copy of each version, which outlasts a change or removal of the original."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from cleave.adapters.config import CONFIG
from cleave.adapters.files import MAX_BYTES, WEIGHTS, AdapterFiles, read_adapter, require_files
from cleave.checkpoint.hub import HubModel
from cleave.errors import AdapterLost, StartupError
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Adapter

_KEPT_BYTES = 2 * MAX_BYTES


def is_local(source: str) -> bool:
    return source.startswith(("/", ".", "~")) or os.path.exists(source)


def open_adapter(settings: Settings, source: str) -> tuple[Adapter, AdapterFiles]:
    """Whatever a folder has now, or a hub id with an optional @revision."""
    if is_local(source):
        folder = Path(source := os.path.abspath(os.path.expanduser(source)))
        if not os.path.isdir(folder):
            raise StartupError(f"{source} is not a folder. Pass the one that holds {CONFIG}.")
    else:
        repo, _, revision = source.partition("@")
        hub = HubModel(repo, revision or None, settings.download_dir, settings.hf_token, first=CONFIG)
        require_files(hub.sizes, source)
        hub.fetch([WEIGHTS], bar=False)
        folder, source = hub.folder, f"{repo}@{hub.commit}"
    files = read_adapter(folder)
    with suppress(OSError, StartupError):  # without a copy, it is served for as long as the original stays as it is
        _keep(files, settings.cache_folder / "adapters")
    return Adapter(digest=files.digest, source=source), files


def fetch_adapter(settings: Settings, adapter: Adapter) -> AdapterFiles:
    """This very version."""
    with suppress(OSError, StartupError):
        return _read_copy(settings.cache_folder / "adapters" / adapter.digest.hex(), adapter.digest)
    try:
        _, files = open_adapter(settings, adapter.source)
    except StartupError as error:
        raise AdapterLost(error.message) from None
    if files.digest != adapter.digest:
        raise AdapterLost(f"The files in {adapter.source} are not those that were loaded.")
    return files


def _read_copy(folder: Path, digest: bytes) -> AdapterFiles:
    if (files := read_adapter(folder)).digest != digest:
        raise StartupError(f"{folder} is damaged.")
    os.utime(folder)
    return files


def _keep(files: AdapterFiles, root: Path) -> None:
    target = root / files.digest.hex()
    with suppress(OSError, StartupError):
        _read_copy(target, files.digest)
        return
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target) as fresh:
        for name in (CONFIG, WEIGHTS):
            shutil.copyfile(files.folder / name, Path(fresh, name))
        _read_copy(Path(fresh), files.digest)
        for name in (CONFIG, WEIGHTS):
            Path(fresh, name).replace(target / name)
    total = 0
    for folder in sorted(root.iterdir(), key=os.path.getmtime, reverse=True):
        if (total := total + sum(path.stat().st_size for path in folder.rglob("*"))) > _KEPT_BYTES:
            shutil.rmtree(folder, ignore_errors=True)
