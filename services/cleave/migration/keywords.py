"""The keywords of `cleave.LLM`: Cleave's settings, and those of vLLM's and FastDeploy's `LLM`."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from cleave.migration.translate import refuse, translate
from cleave.settings import Settings

log = logging.getLogger(__name__)


def keyword_settings(options: Mapping[str, Any], read: Collection[str]) -> Settings:
    """Refuses what would do nothing without a cluster: any setting but those that are `read`."""
    result, of_cluster = translate(options, read), Settings.model_fields.keys() - set(read)
    refuse(
        (f"`{name}` is a setting of a cluster", "it has no meaning offline")
        if name in of_cluster
        else (f"`{name}`", result.faults[name])
        for name in options
        if name in result.faults or name in of_cluster
    )
    for name, reason in result.notes.items():
        log.warning("`%s` is accepted but has no effect: %s", name, reason)
    return result.settings
