"""The calls that the controller makes to the Kubernetes API, all within one namespace."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import urllib3
from kubernetes import client, config

from cleave.controller.survey import Pod, Workload
from cleave.errors import StartupError

Object = dict[str, Any]

_COST = "controller.kubernetes.io/pod-deletion-cost"
_MANAGER = "cleave-controller"


class ApiFailed(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Kubernetes:
    def __init__(self, namespace: str, timeout: float) -> None:
        configuration = client.Configuration()
        try:
            try:
                config.load_incluster_config(configuration)
            except config.ConfigException:
                config.load_kube_config(client_configuration=configuration)
        except config.ConfigException as error:
            raise StartupError("The controller runs in a pod with a service account, or with KUBECONFIG.") from error
        configuration.retries = False  # the next round is the retry, and only if this process still leads
        self._client = client.ApiClient(configuration)
        self._core = client.CoreV1Api(self._client)
        self._apps = client.AppsV1Api(self._client)
        self._coordination = client.CoordinationV1Api(self._client)
        self._namespace = namespace
        self._timeout = timeout
        self._uids: dict[str, str] = {}

    def close(self) -> None:
        self._client.close()

    def workload(self, deployment: str) -> Workload:
        scale = self._call(self._apps.read_namespaced_deployment_scale, name=deployment)
        self._uids[deployment] = scale["metadata"]["uid"]
        pods = self._call(self._core.list_namespaced_pod, label_selector=scale["status"]["selector"])["items"]
        live = [_pod(pod) for pod in pods if pod["status"].get("phase") not in ("Failed", "Succeeded")]
        return Workload(scale["spec"].get("replicas", 0), live)

    def scale(self, deployment: str, replicas: int) -> None:
        body = {"spec": {"replicas": replicas}}
        self._call(self._apps.patch_namespaced_deployment_scale, name=deployment, body=body, field_manager=_MANAGER)

    def set_cost(self, pod: str, cost: int) -> None:
        body = {"metadata": {"annotations": {_COST: str(cost) if cost else None}}}
        try:
            self._call(self._core.patch_namespaced_pod, name=pod, body=body, field_manager=_MANAGER)
        except ApiFailed as error:
            if error.status != 404:
                raise

    def record(self, deployment: str, reason: str, message: str, *, warning: bool = False) -> None:
        """An Event, which `kubectl describe` shows with the Deployment."""
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        about = {"apiVersion": "apps/v1", "kind": "Deployment", "namespace": self._namespace, "name": deployment}
        body = {
            "metadata": {"generateName": f"{deployment}-"},
            "involvedObject": about | {"uid": self._uids[deployment]},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": _MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._call(self._core.create_namespaced_event, body=body)

    def read_lease(self, name: str) -> Object:
        return self._call(self._coordination.read_namespaced_lease, name=name)

    def write_lease(self, lease: Object) -> Object:
        """Fails with status 409 if the Lease has changed since it was read."""
        write = self._coordination.replace_namespaced_lease
        return self._call(write, name=lease["metadata"]["name"], body=lease, field_manager=_MANAGER)

    def _call(self, method: Callable[..., Any], **arguments: Any) -> Object:
        # Plain JSON: the client takes seconds to build its own objects for a thousand pods.
        try:
            response = method(
                namespace=self._namespace, _preload_content=False, _request_timeout=self._timeout, **arguments
            )
            answer: Object = json.loads(response.data)
        except client.ApiException as error:
            raise ApiFailed(f"{error.status} {error.reason}: {str(error.body).strip()}", error.status) from error
        except urllib3.exceptions.HTTPError as error:
            raise ApiFailed(str(error)) from error
        return answer


def _pod(pod: Object) -> Pod:
    metadata, status = pod["metadata"], pod["status"]
    return Pod(
        name=metadata["name"],
        address=status.get("podIP", ""),
        ready=any(each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions", ())),
        leaving="deletionTimestamp" in metadata,
        version=metadata["labels"].get("pod-template-hash", ""),
        cost=int(metadata.get("annotations", {}).get(_COST, 0)),
    )
