"""The services that `cleave serve` starts for each model, with the memory and GPUs that they share."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from cleave.adapters.named import check_adapter_names, with_adapter_beside, with_adapters
from cleave.checkpoint.source import Checkpoint, open_checkpoint
from cleave.cli.lineup import ModelEntry
from cleave.cli.logs import report_workers
from cleave.cli.version import Services
from cleave.errors import StartupError
from cleave.resources.allotment import WantedWorkers, allot_together
from cleave.settings import WORKERS

log = logging.getLogger(__name__)


class HostPlan:
    """Refuses models that do not fit together, whether or not their weights are here yet."""

    def __init__(self, entries: Sequence[ModelEntry]) -> None:
        self.entries: list[ModelEntry] = []
        wanted: list[WantedWorkers] = []
        check_adapter_names([entry.settings for entry in entries])
        for given in entries:
            with about(given, entries):
                entry, checkpoint = _opened(replace(given, settings=with_adapters(given.settings)))
                if entries[1:]:  # two may have the same weights, and one may be up before the other
                    entry = entry.changed(deployment=entry.settings.deployment_name)
                wanted.append(_wanted(entry, checkpoint, _label(entry, entries)))
            self.entries.append(entry)
        self._models = list(allot_together(wanted))
        self._lock = threading.Lock()

    def checkpoint(self, at: int) -> Checkpoint:
        return self._models[at].checkpoint

    def services(self, at: int) -> Services:
        """Those of one model, behind the gateway."""
        settings, label = self.entries[at].settings, _label(self.entries[at], self.entries)
        counts = _counts(self.entries[at], self.checkpoint(at))
        workers = [
            (role, worker if role == "prefill" else worker.changed(kv_port=0))
            for role, worker in zip(_roles(counts), self._models[at].workers, strict=True)
        ]
        report_workers(settings, workers, label)
        log.info("%sStarting %s", label, ", ".join(f"{count} {role}" for role, count in counts.items() if count))
        return [(role, settings) for role in ("preprocessor", "postprocessor") for _ in range(counts[role])] + workers

    def again(self, at: int, checkpoint: Checkpoint) -> Services:
        """For a new version of one model, in what the others leave."""
        with self._lock:
            self.entries[at] = replace(self.entries[at], settings=with_adapter_beside(self.entries[at].settings))
            wanted = _wanted(self.entries[at], checkpoint, _label(self.entries[at], self.entries))
            (self._models[at],) = allot_together([wanted], self._models[:at] + self._models[at + 1 :])
        return self.services(at)


@contextmanager
def about(entry: ModelEntry, entries: Sequence[ModelEntry]) -> Iterator[None]:
    """Says which of several models a refusal concerns."""
    try:
        yield
    except StartupError as error:
        raise StartupError(_label(entry, entries) + error.message) from error.__context__


def _label(entry: ModelEntry, entries: Sequence[ModelEntry]) -> str:
    return f"{entry.name}: " if entries[1:] else ""


def _opened(entry: ModelEntry) -> tuple[ModelEntry, Checkpoint]:
    """A --max-model-len for several models leaves alone those whose own limit is lower."""
    if "max_model_len" in entry.shared and (most := entry.settings.max_model_len):
        free = entry.changed(max_model_len=None)
        if (checkpoint := open_checkpoint(free.settings, weights=False, progress=True)).max_model_len <= most:
            return free, checkpoint
    return entry, open_checkpoint(entry.settings, weights=False, progress=True)


def _wanted(entry: ModelEntry, checkpoint: Checkpoint, label: str) -> WantedWorkers:
    settings = entry.settings
    own = {"prefill": settings.prefill_tensor_parallel_size, "decode": settings.decode_tensor_parallel_size}
    sizes = [own[role] or settings.tensor_parallel_size for role in _roles(_counts(entry, checkpoint))]
    own_share = bool(label) and "gpu_memory_utilization" in settings.model_fields_set - entry.shared
    return WantedWorkers(settings, checkpoint, sizes, own_share, label)


def _roles(counts: dict[str, int]) -> list[str]:
    return [role for role in WORKERS for _ in range(counts[role])]


def _counts(entry: ModelEntry, checkpoint: Checkpoint) -> dict[str, int]:
    settings, generates = entry.settings, checkpoint.config.generates
    if not generates and not settings.prefill and "prefill" not in entry.shared:
        raise StartupError(f"{settings.model} only embeds, which takes a prefill worker: raise --prefill.")
    return {
        "preprocessor": settings.preprocessors,
        "prefill": settings.prefill if generates else max(1, settings.prefill),
        "decode": settings.decode if generates else 0,
        "postprocessor": settings.postprocessors if generates else 0,
    }
