"""The keywords of `cleave.LLM`: Cleave's settings, and those of vLLM's and FastDeploy's `LLM`."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from cleave.migration.translate import refuse, translate
from cleave.settings import MODEL_SERVICES, Settings, declared

log = logging.getLogger(__name__)


def keyword_settings(options: Mapping[str, Any], of_services: Collection[str]) -> Settings:
    """Refuses what would do nothing without a cluster, as those named in `of_services` would."""
    roles = {name: set(declared(field).roles) for name, field in Settings.model_fields.items()}
    read = {name for name, own in roles.items() if own and own <= set(MODEL_SERVICES)} - set(of_services) | {"seed"}
    result = translate(options, read)
    refuse(
        (f"`{name}` is a setting of a cluster", "it has no meaning offline")
        if name in roles and name not in read
        else (f"`{name}`", result.faults[name])
        for name in options
        if name in result.faults or (name in roles and name not in read)
    )
    for name, reason in result.notes.items():
        log.warning("`%s` is accepted but has no effect: %s", name, reason)
    return result.settings
