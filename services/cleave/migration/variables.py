"""The environment variables of vLLM and FastDeploy, none of which is read."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)


def report_variables(names: Iterable[str]) -> None:
    if foreign := sorted(name for name in names if name.startswith(("VLLM_", "FD_"))):
        key = " A key is asked for only with --api-key or CLEAVE_API_KEY." * any("API_KEY" in name for name in foreign)
        log.warning("Variables of vLLM and FastDeploy have no effect: %s.%s", ", ".join(foreign), key)
