"""What a process tells its operator."""

import logging
import os
import warnings

from cleave.cli.options import declared, flag_name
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
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says so on import; nothing here is compiled by it


def report_idle_flags(settings: Settings) -> None:
    for setting in sorted(settings.model_fields_set):
        text = declared(Settings.model_fields[setting]).help
        if text.startswith("No effect"):
            log.warning("%s is accepted but has n%s", flag_name(setting), text[1:])
