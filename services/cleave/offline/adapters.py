"""The offline API's LoRA adapters: those of its settings, and those that a call brings."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cleave.adapters.config import CONFIG
from cleave.adapters.files import WEIGHTS
from cleave.adapters.named import named_adapters
from cleave.adapters.store import open_adapter
from cleave.errors import InvalidRequest, StartupError
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Adapter


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter, by its folder or hub id, in vLLM's form. Its files alone decide which it is."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False


AskedAdapter = LoRARequest | str | None  # a string is a name from `lora_modules`
AskedAdapters = AskedAdapter | Sequence[AskedAdapter]  # for all of a call's prompts, or for each


class OfflineAdapters:
    def __init__(self, settings: Settings, check: Callable[[Adapter], object]) -> None:
        self.named = named_adapters(settings)
        self._settings, self._check = settings, check
        self._read: dict[str, tuple[object, Adapter]] = {}  # by path, with the state of its files

    def of_model(self, name: str) -> Adapter | None:
        """The one that a request for this model gets. A model may have one of its own."""
        return self.named.get(name) or self.named.get(self._settings.model_names[0])

    def each(self, asked: AskedAdapters, count: int) -> list[Adapter | None]:
        if asked is None or isinstance(asked, str) or not isinstance(asked, Sequence):
            return [self._one(asked)] * count
        if len(asked) != count:
            raise InvalidRequest(f"There are {count} prompts but {len(asked)} of lora_request.", param="lora_request")
        return [self._one(each) for each in asked]

    def _one(self, asked: AskedAdapter) -> Adapter | None:
        if asked is None:
            return None
        if isinstance(asked, str) and asked in self.named:
            return self.named[asked]
        if not isinstance(path := getattr(asked, "lora_path", None), str | os.PathLike) or not path:
            raise InvalidRequest(
                f"`lora_request` must be a LoRARequest with a path, or a name from lora_modules, not {asked!r:.200}.",
                param="lora_request",
            )
        state = _state(path := os.fspath(path))
        if path not in self._read or (state and state != self._read[path][0]):
            try:
                adapter, _ = open_adapter(self._settings, path)
                self._check(adapter)
            except StartupError as error:
                raise InvalidRequest(f"The adapter {path}: {error.message}", param="lora_request") from None
            self._read[path] = state, adapter
        return self._read[path][1]


def _state(path: str) -> object:
    """Differs once a folder's adapter has been saved again. None for what is no such folder."""
    with suppress(OSError, ValueError):
        stats = [Path(os.path.expanduser(path), name).stat() for name in (CONFIG, WEIGHTS)]
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
    return None
