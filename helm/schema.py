"""Writes the chart's values schema, and which role reads which setting, from the settings' declarations."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cleave.cli.lineup import OF_THE_FIRST
from cleave.controller.settings import SHARED, ControllerSettings, ScalingTargets
from cleave.settings import MODEL_SERVICES, SERVICES, declared

Schema = dict[str, Any]

CHART = Path(__file__).parent / "cleave"

# The chart sets these itself, from other values or from its own layout.
_MANAGED = {
    *("model", "revision", "api_key", "cluster_secret", "redis_url", "cluster_name", "cache_dir", "gpu_ids"),
    *("port", "grpc_port", "bind_host", "bind_port", "advertise_host", "kv_port", "metrics_port"),
    *("namespace", "lease", "fleet", "admin_api_key", "hf_token", "redis_password"),
    *(f"{role}_{what}" for role in ("prefill", "decode") for what in ("deployment", "min", "max", "gpus")),
}

_TEXT: Schema = {"type": "string"}
_SWITCH: Schema = {"type": "boolean"}
_COUNT: Schema = {"type": "integer", "minimum": 0}
_POSITIVE: Schema = {"type": "integer", "minimum": 1}
_WORD: Schema = {"type": "string", "pattern": r"^[^,\s]+$"}  # a list travels in one variable, between commas
_WORDS: Schema = {"type": "array", "items": _WORD}
_TEXTS: Schema = {"type": "object", "additionalProperties": _TEXT}
_SOME_PODS: Schema = {"type": ["integer", "string"], "minimum": 0, "pattern": r"^\d+%$"}
_QUANTITY: Schema = {"type": ["number", "string"], "pattern": r"^(\d+(\.\d+)?([mkMGT]|[KMGT]i)?)?$"}
_DIGEST: Schema = {"type": "string", "pattern": "^(sha256:[0-9a-f]{64})?$"}
# Kubernetes' own shapes, which the API server checks.
_OBJECT: Schema = {"type": "object"}
_OBJECTS: Schema = {"type": "array", "items": _OBJECT}
# What the release, and each role, may add to its pods.
_ADDITIONS = {
    **dict.fromkeys(("env", "envFrom", "initContainers", "sidecars"), _OBJECTS),
    **dict.fromkeys(("startupProbe", "readinessProbe", "livenessProbe"), _OBJECT),
}


def _only(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _readers() -> dict[str, list[str]]:
    return {
        name.replace("_", "-"): [*declared(field).roles, *(["controller"] if name in SHARED else [])]
        for name, field in ControllerSettings.model_fields.items()
        if name not in _MANAGED and declared(field).roles
    }


def _read_by(*roles: str) -> list[str]:
    return [flag for flag, readers in _readers().items() if set(readers) & set(roles)]


def _settings(*roles: str) -> Schema:
    return _only(**_refer(_read_by(*roles)))


def _takes(setting: str, value: Any) -> bool:
    try:
        ControllerSettings.model_validate({setting: value})
    except ValidationError:
        return False
    return True


def _definitions() -> dict[str, Schema]:
    fields = ControllerSettings.model_json_schema()["properties"]
    definitions = {}
    for flag in _readers():
        field = fields[setting := flag.replace("-", "_")]
        if field.get("type") == "array":
            definitions[flag] = _WORDS | {"items": {"anyOf": [_WORD, _OBJECT]}} if _takes(setting, [{}]) else _WORDS
        elif _takes(setting, {}):
            definitions[flag] = {"type": ["string", "object", "null"]}
        else:
            definitions[flag] = {key: value for key, value in field.items() if key not in ("title", "default")}
    return definitions


def _pod(**more: Schema) -> Schema:
    amounts = {"type": "object", "additionalProperties": _QUANTITY}
    return _only(
        image=_only(repository=_TEXT, tag=_TEXT, digest=_DIGEST),
        resources=_only(requests=amounts, limits=amounts),
        nodeSelector=_TEXTS,
        tolerations=_OBJECTS,
        affinity=_OBJECT,
        priorityClassName=_TEXT,
        podAnnotations=_TEXTS,
        podLabels=_TEXTS,
        **more,
    )


def _service(role: str, **more: Schema) -> Schema:
    return _pod(
        replicas=_POSITIVE,
        settings=_settings(role),
        rollout=_only(maxSurge=_SOME_PODS, maxUnavailable=_SOME_PODS),
        maxDisrupted=_SOME_PODS,
        **_ADDITIONS,
        **more,
    )


def _worker(role: str) -> Schema:
    for_gpus = {"gpus": _COUNT, "runtimeClassName": _TEXT, "hostIPC": _SWITCH, "hostPID": _SWITCH}
    return _service(role, enabled=_SWITCH, maxReplicas=_POSITIVE, sharedMemory=_QUANTITY, **for_gpus)


def _claim(**more: Schema) -> Schema:
    return _only(persistent=_SWITCH, size=_QUANTITY, storageClass=_TEXT, accessMode=_TEXT, existingClaim=_TEXT, **more)


def _of_a_model() -> dict[str, Schema]:
    """The values that an entry of `models` has as the chart itself does."""
    return {
        "preprocessor": _service("preprocessor"),
        "postprocessor": _service("postprocessor"),
        "prefill": _worker("prefill"),
        "decode": _worker("decode"),
        "kvTiers": _only(hostMemory=_QUANTITY, disk=_claim(enabled=_SWITCH)),
    }


def _refer(names: Iterable[str]) -> dict[str, Schema]:
    return {name: {"$ref": f"#/definitions/{name}"} for name in names}


def schema() -> Schema:
    entry = _only(
        name=_WORD,
        model=_TEXT | {"minLength": 1},
        revision=_TEXT,
        settings=_only(**_refer(flag for flag in _read_by(*MODEL_SERVICES) if flag != "deployment")),
        controller=_only(settings=_only(**_refer(name.replace("_", "-") for name in ScalingTargets.model_fields))),
        **_refer(_of_a_model()),
    )
    values = _only(
        model=_TEXT,
        revision=_TEXT,
        models={"type": "array", "items": entry | {"required": ["model"]}},
        settings=_settings(*SERVICES),
        nameOverride={"type": "string", "pattern": "^([a-z]([a-z0-9-]*[a-z0-9])?)?$"},
        image=_only(
            registry=_TEXT,
            tag=_TEXT,
            digest=_DIGEST,
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            pullSecrets={"type": "array", "items": _TEXT},
        ),
        commonLabels=_TEXTS,
        serviceAccount=_only(create=_SWITCH, name=_TEXT, annotations=_TEXTS),
        auth=_only(enabled=_SWITCH, apiKeys=_WORDS, adminApiKeys=_WORDS, existingSecret=_TEXT),
        hub=_only(token=_TEXT, existingSecret=_TEXT),
        cache=_claim(),
        **_ADDITIONS,
        volumes=_OBJECTS,
        volumeMounts=_OBJECTS,
        gpuResource=_TEXT,
        spreadOver={"type": "array", "items": _TEXT},
        podSecurityContext=_OBJECT,
        rolloutDeadlineSeconds=_POSITIVE,
        gateway=_service("gateway"),
        controller=_service("controller", enabled=_SWITCH),
        redis=_pod(url=_TEXT, existingSecret=_TEXT),
        service=_only(
            type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
            port=_POSITIVE | {"maximum": 65535},
            grpcPort=_POSITIVE | {"maximum": 65535},
            annotations=_TEXTS,
        ),
        ingress=_only(
            enabled=_SWITCH,
            className=_TEXT,
            host=_TEXT,
            path={"type": "string", "pattern": "^/"},
            pathType={"enum": ["Prefix", "Exact", "ImplementationSpecific"]},
            tlsSecret=_TEXT,
            annotations=_TEXTS,
        ),
        httpRoute=_only(enabled=_SWITCH, parentRefs=_OBJECTS, hostnames={"type": "array", "items": _TEXT}),
        networkPolicy=_only(enabled=_SWITCH, clients=_OBJECTS, monitors=_OBJECTS),
        serviceMonitor=_only(enabled=_SWITCH, interval={"type": "string", "pattern": r"^\d+[smh]$"}, labels=_TEXTS),
        **_refer(_of_a_model()),
        **{"global": _OBJECT},
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **values,
        "definitions": _definitions() | _of_a_model(),
    }


def files() -> dict[Path, str]:
    readers = "".join(f"{flag}: [{', '.join(roles)}]\n" for flag, roles in _readers().items())
    own = "".join(f"- {name.replace('_', '-')}\n" for name in OF_THE_FIRST if name in ControllerSettings.model_fields)
    return {
        CHART / "files/of_one_model.yaml": f"# No entry of `models` inherits these. Written by helm/schema.py.\n{own}",
        CHART / "values.schema.json": json.dumps(schema(), indent=1) + "\n",
        CHART / "files/readers.yaml": f"# The roles that read each setting. Written by helm/schema.py.\n{readers}",
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
