"""Install, upgrade and uninstall, against a real API server."""

import contextlib

import pytest
import yaml

from cleave.controller.api import ApiFailed, Kubernetes
from cleave.controller.election import Election
from cleave.settings import SERVICES
from tests.cluster.launch import until
from tests.kubernetes.node import Node
from tests.kubernetes.plane import role_of
from tests.kubernetes.tools import ROOT

pytestmark = pytest.mark.kubernetes

KINDS = (
    *("deployments", "replicasets", "pods", "services", "secrets", "leases"),
    *("networkpolicies", "poddisruptionbudgets", "roles", "rolebindings"),
)


def test_a_release_is_installed_upgraded_and_removed_whole(namespace, tmp_path):
    with Node(namespace, tmp_path, runs=lambda role: False) as node:
        notes = namespace.apply({"model": "a/b", "ingress": {"enabled": True, "host": "a.test", "tlsSecret": "tls"}})
        assert "service/x-cleave-gateway" in notes
        until(node.settled)
        assert {pod.role for pod in node.pods()} == {*SERVICES, "controller", "redis"}
        assert all(pod.container["securityContext"]["readOnlyRootFilesystem"] for pod in node.pods())
        until(
            lambda: all(each["status"]["disruptionsAllowed"] == 1 for each in namespace.items("poddisruptionbudgets"))
        )

        drawn = namespace.get("secrets/x-cleave-secrets")["data"]
        assert len({drawn[key] for key in ("api-key", "cluster-secret", "redis-password")}) == 3
        namespace.apply({"model": "a/b", "auth": {"apiKeys": ["one", "two"]}})
        assert namespace.secret("api-key") == "one,two"
        namespace.apply({"model": "a/b", "image": {"tag": "next"}})
        assert namespace.get("secrets/x-cleave-secrets")["data"] == drawn
        until(node.settled)
        assert {pod.container["image"] for pod in node.pods("decode")} == {"cleave:next"}

        namespace.helm("uninstall", "x")
        until(lambda: not any(map(namespace.items, KINDS)))


@pytest.mark.parametrize("example", sorted((ROOT / "deploy/values").iterdir()), ids=lambda path: path.stem)
def test_the_examples_pods_pass_the_restricted_level(namespace, example):
    # These two kinds are defined by add-ons that this control plane does not have.
    without = {"httpRoute": {"enabled": False}, "serviceMonitor": {"enabled": False}}
    namespace.apply(yaml.safe_load(example.read_text()) | without)
    roles = set(map(role_of, namespace.items("deployments")))
    until(lambda: set(map(role_of, namespace.items("pods"))) == roles)


def test_the_namespace_refuses_a_pod_that_is_not_restricted(namespace):
    with pytest.raises(AssertionError, match="PodSecurity"):
        namespace.apply({"model": "a/b", "podSecurityContext": {"runAsUser": 0, "runAsNonRoot": False}})


def test_the_controller_may_do_its_job_and_nothing_else(namespace):
    namespace.apply({"model": "a/b"})
    with namespace.plane.client(namespace.token("x-cleave-controller")) as account:

        def may(verb, resource, name="", where=namespace.name):
            kind, _, part = resource.partition("/")
            group = {"deployments": "apps", "leases": "coordination.k8s.io"}.get(kind, "")
            asked = {
                "namespace": where,
                "verb": verb,
                "group": group,
                "resource": kind,
                "subresource": part,
                "name": name,
            }
            review = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
            return account.post(review, json={"spec": {"resourceAttributes": asked}}).json()["status"]["allowed"]

        until(lambda: may("patch", "deployments/scale", "x-cleave-decode"))
        assert not may("patch", "deployments/scale", "x-cleave-gateway")
        assert not may("patch", "deployments", "x-cleave-decode")
        assert not may("get", "secrets", "x-cleave-secrets")
        assert not may("update", "leases", "another")
        assert not may("create", "pods")
        assert not may("delete", "pods")
        assert not may("list", "pods", where="default")


@pytest.fixture
def api(namespace, monkeypatch):
    """The controller's calls, under its own account."""
    namespace.apply({"model": "a/b"})
    kubeconfig = namespace.plane.write_kubeconfig(namespace.token("x-cleave-controller"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr("kubernetes.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", str(kubeconfig))
    with contextlib.closing(Kubernetes(namespace.name, timeout=60)) as calls:
        yield calls


def test_refusals_are_errors_and_one_of_two_candidates_wins(api):
    with pytest.raises(ApiFailed, match="403"):
        api.scale("x-cleave-gateway", 9)
    api.set_cost("a-pod-that-has-gone", -1)

    vacant = api.read_lease("x-cleave-controller")
    first, second = (Election(api, "x-cleave-controller", name, 600) for name in ("first", "second"))
    first.campaign()
    second.campaign()
    assert (first.leading, second.leading) == (True, False)
    with pytest.raises(ApiFailed, match="409"):
        api.write_lease(vacant | {"spec": {"holderIdentity": "late"}})
    first.resign()
    second.campaign()
    assert (first.leading, second.leading) == (False, True)


def test_turning_the_controller_off_gives_the_count_back_to_the_values(namespace, api):
    api.scale("x-cleave-decode", 3)
    assert namespace.replicas("decode") == 3
    namespace.apply({"model": "a/b", "controller": {"enabled": False}, "decode": {"replicas": 2}})
    assert namespace.replicas("decode") == 2
