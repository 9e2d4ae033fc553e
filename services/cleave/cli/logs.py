"""What a process tells its operator."""

import logging
import os
import warnings
from collections.abc import Sequence

from cleave.cli.arguments import flag_name
from cleave.cli.host import SPARE_HOME
from cleave.settings import Settings
from cleave.telemetry.logs import JsonFormatter

log = logging.getLogger(__name__)


def start_logging(role: str, settings: Settings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(JsonFormatter(role))
        logging.captureWarnings(True)
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s {role:<13} %(message)s", "%H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("cleave").setLevel(settings.log_level.upper())
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # a lost peer is routine, and is logged where it is handled
    os.environ.setdefault("GLOG_minloglevel", "1")  # Paddle announces each connection of a group, in its own format
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says so on import; nothing here is compiled by it


def report_workers(given: Settings, workers: Sequence[tuple[str, Settings]], label: str = "") -> None:
    """Where each worker runs, and which of the given flags do nothing there."""
    for role, worker in workers:
        if worker.device == "gpu" and worker.gpu_ids:
            gpus = ", ".join(map(str, worker.gpu_ids))
            log.info("%sA %s worker gets %.0f%% of GPU %s", label, role, 100 * worker.gpu_memory_utilization, gpus)
    if (home := os.environ.get("HOME", "")).endswith(SPARE_HOME):
        log.warning("There is no HOME that can be written, so %s stands in for it and holds the caches.", home)
    widest = max((worker for _, worker in workers), key=lambda worker: worker.tensor_parallel_size)
    for setting, reason in given.without_effect(widest).items():
        log.warning("%s%s is accepted but has %s", label, flag_name(setting), reason)
