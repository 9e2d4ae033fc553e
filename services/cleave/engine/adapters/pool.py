"""Keeps a bounded number of adapters in memory, and holds each sequence back until its own is there."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from cleave.adapters.files import AdapterFiles
from cleave.adapters.store import fetch_adapter
from cleave.engine.sequence import Sequence
from cleave.errors import AdapterLost, StartupError, Unavailable
from cleave.models.base import Adaptable
from cleave.models.lora import LoadedAdapter
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Adapter

log = logging.getLogger(__name__)

_LOADERS = 4  # so that one slow download does not hold up the others


@dataclass(eq=False)
class _Resident:
    slot: int
    loading: Future[LoadedAdapter] | None  # None once the model has it
    users: set[Sequence] = field(default_factory=set)


class AdapterPool:
    """For the engine's thread, but for `read`. Files are read on other threads, which then call `wake`."""

    def __init__(self, settings: Settings, model: Adaptable) -> None:
        self.wake: Callable[[], None] = lambda: None
        self.settings = settings
        self.slots: dict[Sequence, int] = {}  # of those that may run, and have an adapter
        self._model = model
        self._residents: OrderedDict[bytes, _Resident] = OrderedDict()  # by digest, the least recently used first
        self.waiting: dict[Sequence, None] = {}  # in order of arrival
        self._failed: list[Sequence] = []
        self._loaders = ThreadPoolExecutor(_LOADERS, "adapter")

    def close(self) -> None:
        self._loaders.shutdown(wait=False, cancel_futures=True)

    def read(self, adapter: Adapter) -> AdapterFiles:
        """Raises unless this version can be had, and fits the model."""
        self._model.lora.fit(files := fetch_adapter(self.settings, adapter))
        return files

    def preload(self, adapter: Adapter) -> None:
        """Before the engine has any sequence."""
        if adapter.digest not in self._residents:
            loaded, slot = self._load(adapter), self._free_slot()
            assert slot is not None
            self._model.place_adapter(slot, loaded)
            self._residents[adapter.digest] = _Resident(slot, None)

    def holds_back(self, sequence: Sequence) -> bool:
        """If so, `take_ready` or `take_failed` gives it later."""
        if adapted := bool(sequence.job.adapter.digest):
            self.waiting[sequence] = None
        return adapted

    def release(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self.slots.pop(sequence, None)
        if self._residents and (resident := self._residents.get(sequence.job.adapter.digest)):
            resident.users.discard(sequence)

    def take_ready(self) -> list[Sequence]:
        """While one waits for a slot, the least recently used adapter gets no new sequence, and so will leave."""
        ready: list[Sequence] = []
        leaving: _Resident | None = None
        for sequence in list(self.waiting):
            adapter = sequence.job.adapter
            if (resident := self._residents.get(adapter.digest)) is None:
                if leaving is not None or (slot := self._free_slot()) is None:
                    leaving = leaving or next(iter(self._residents.values()))
                    continue
                loading = self._loaders.submit(self._load, adapter)
                loading.add_done_callback(lambda _: self.wake())
                resident = self._residents[adapter.digest] = _Resident(slot, loading)
            if sequence not in resident.users:
                if resident is leaving and resident.loading is None:
                    continue
                resident.users.add(sequence)
                if resident is not leaving:
                    self._residents.move_to_end(adapter.digest)
        for digest, resident in list(self._residents.items()) if self.waiting else ():
            if resident.loading is not None and resident.loading.done():
                self._place(digest, resident, resident.loading)
        for sequence in list(self.waiting):
            resident = self._residents.get(sequence.job.adapter.digest)
            if resident is not None and resident.loading is None and sequence in resident.users:
                del self.waiting[sequence]
                self.slots[sequence] = resident.slot
                ready.append(sequence)
        return ready

    def take_failed(self) -> list[Sequence]:
        failed, self._failed = self._failed, []
        return failed

    def _load(self, adapter: Adapter) -> LoadedAdapter:
        return self._model.lora.load(adapter, self.read(adapter))

    def _free_slot(self) -> int | None:
        if len(self._residents) < self.settings.max_loras:
            return min(set(range(len(self._residents) + 1)) - {each.slot for each in self._residents.values()})
        idle = next((digest for digest, each in self._residents.items() if not each.users), None)
        return None if idle is None else self._residents.pop(idle).slot

    def _place(self, digest: bytes, resident: _Resident, loading: Future[LoadedAdapter]) -> None:
        try:
            loaded = loading.result()
        except Exception as error:
            del self._residents[digest]
            for sequence in resident.users:
                del self.waiting[sequence]
                self._failed.append(sequence)
            if resident.users:
                self._fail(resident.users, error)
            self.wake()  # another may be waiting for the slot
        else:
            self._model.place_adapter(resident.slot, loaded)
            resident.loading = None

    def _fail(self, sequences: set[Sequence], error: Exception) -> None:
        """The server's paths are for its log, not for every client."""
        log.error("Cannot load the adapter from %s: %s", next(iter(sequences)).job.adapter.source, error)
        if isinstance(error, AdapterLost):
            error = AdapterLost("The adapter's files have changed or gone since it was loaded. Load it again.")
        elif isinstance(error, StartupError):
            error = Unavailable("The adapter does not fit the model that is now served.")
        for sequence in sequences:
            sequence.fail(error)
