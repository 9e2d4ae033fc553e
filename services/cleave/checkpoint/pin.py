"""Holds one version of a model's files, so that a service that starts later reads what the others read."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from cleave.checkpoint.files import folder_sizes
from cleave.checkpoint.key import weights_digest
from cleave.checkpoint.selection import is_known
from cleave.checkpoint.source import PINNED, Checkpoint, open_checkpoint
from cleave.errors import StartupError
from cleave.settings import Settings

_QUIET = 5.0  # seconds without a write, after which a folder counts as whole

# Each file's size, modification time and change time, or None for one that is not there.
Stamps = dict[Path, tuple[int, int, int] | None]


class Pin:
    """A folder with copies of the small files, and links to the shards, which this process keeps open.

    So a shard outlives its removal or replacement. Only a write into the file itself loses it.
    """

    def __init__(self, settings: Settings, parent: Path, *, trust_commit: bool = True) -> None:
        self._settings, self._parent = settings, parent
        source = open_checkpoint(settings, weights=True, progress=True)
        self._source = source.folder
        template = Path(os.path.expanduser(settings.chat_template or ""))
        self._template = template if os.path.exists(template) and not template.is_dir() else None
        self._source_stamps = self._look()
        with ExitStack() as held, self._explained():
            self._folder = Path(tempfile.mkdtemp(prefix="model-", dir=parent))
            held.callback(shutil.rmtree, self._folder, ignore_errors=True)
            names = [*source.small_files, *_module_configs(source)]
            self._copies = {self._folder / name: (source.folder / name).read_bytes() for name in names}
            self._links = {self._folder / shard.name: _hold(shard, held) for shard in source.shards}
            self._changes: dict[str, Any] = {"model": str(self._folder), "served_model_name": settings.model_names}
            if source.overrides:  # some go by the model's name
                self._changes["hf_overrides"] = source.overrides
            if self._template is not None:
                self._changes["chat_template"] = str(self._folder / f"given-template{self._template.suffix}")
                self._copies[Path(self._changes["chat_template"])] = self._template.read_bytes()
            self._write()
            self._stamps = _stamps(self._links)
            self._commit = source.commit if trust_commit else None
            self._version = self._commit or self._digest()
            self._changes["revision"] = PINNED + self._version
            self.checkpoint = open_checkpoint(self.applied(settings), weights=True)
            self._require_rest()
            self._held = held.pop_all()

    def close(self) -> None:
        self._held.close()

    def applied(self, settings: Settings) -> Settings:
        return settings.changed(**self._changes)

    def in_users_terms(self, message: str) -> str:
        """Names the user's own files in place of their copies."""
        if self._template is not None:
            message = message.replace(self._changes["chat_template"], str(self._template))
        return message.replace(str(self._folder), str(self._source))

    def holds(self, *, weights: bool) -> bool:
        """Whether a service can start on this version. With `weights`, it may have to read every shard."""
        with suppress(OSError, StartupError):
            self._write()
            stamps = _stamps(self._links)
            if None in stamps.values():
                return False
            if not weights or stamps == self._stamps:
                return True
            # A removal moves the change time too, so that alone proves nothing.
            if self._commit:
                return all((stamps[link] or ())[:2] == (self._stamps[link] or ())[:2] for link in stamps)
            if self._digest() == self._version and _stamps(self._links) == stamps:
                self._stamps = stamps
                return True
        return False

    def source_changed(self) -> bool:
        return self._look() != self._source_stamps

    def successor(self) -> "Pin":
        """What the settings name now. It is refused unless it is whole and has been left alone for a while."""
        self._source_stamps = self._look()
        time.sleep(_QUIET)
        self._require_rest()
        if self._template is not None and not self._template.exists():
            raise StartupError(f"--chat-template: {self._template} is gone.")
        # A cached file that was written to is no longer its commit's.
        with ExitStack() as unless_whole:
            pin = Pin(self._settings, self._parent, trust_commit=False)
            unless_whole.callback(pin.close)
            self._require_rest()
            unless_whole.pop_all()
        return pin

    def _require_rest(self) -> None:
        if self.source_changed():
            raise StartupError(f"{self._source} is still being written.")

    def _look(self) -> Stamps:
        """Any file that a version of the model might use. A trainer's logs beside them do not count."""
        paths = [self._template] if self._template else []
        with suppress(OSError):
            paths += [path for path in self._source.iterdir() if is_known(path.name) or path.suffix == ".safetensors"]
        return _stamps(paths)

    def _digest(self) -> str:
        return weights_digest(list(self._links), self._settings.cache_folder, bar=False)

    def _write(self) -> None:
        """Whatever is missing, also after a cleaner of old temporary files has been by."""
        for path, content in self._copies.items():
            if not path.exists() or path.stat().st_size != len(content):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        for path, target in self._links.items():
            if not path.is_symlink():
                path.symlink_to(target)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = error.filename or self._parent
            raise StartupError(f"Cannot copy the model's small files to TMPDIR: {place}: {error.strerror}.") from None
        except StartupError as error:
            raise StartupError(self.in_users_terms(error.message)) from None


def _module_configs(source: Checkpoint) -> list[str]:
    """An embedder's modules.json may give its pooling any folder."""
    embeds = "modules.json" in source.small_files
    return [name for name in folder_sizes(source.folder) if embeds and name.endswith("/config.json")]


def _hold(shard: Path, held: ExitStack) -> Path:
    """A name for the open file. Only Linux has one, and hides it from the children of a Python with capabilities."""
    descriptors = Path(f"/proc/{os.getpid()}/fd")
    if descriptors.exists() and descriptors.stat().st_uid == os.geteuid():
        return descriptors / str(held.enter_context(shard.open("rb")).fileno())
    return shard.resolve()


def _stamps(paths: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with suppress(OSError):
            stat = path.stat()
            stamps[path] = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return stamps
