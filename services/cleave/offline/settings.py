"""The settings that have a meaning without a cluster."""

from collections.abc import Mapping
from typing import Any

from cleave.migration.keywords import keyword_settings
from cleave.settings import MODEL_SERVICES, Settings, declared

_OF_SERVICES = {
    *("bind_host", "bind_port", "advertise_host", "kv_port", "kv_transport"),
    *("local_prefill_tokens", "step_timeout"),
}
OFFLINE = {"seed"} | {
    name
    for name, field in Settings.model_fields.items()
    if name not in _OF_SERVICES and (roles := declared(field).roles) and set(roles) <= set(MODEL_SERVICES)
}


def offline_settings(options: Mapping[str, Any]) -> Settings:
    return keyword_settings(options, OFFLINE)
