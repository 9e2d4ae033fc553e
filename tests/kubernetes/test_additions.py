"""The values by which a platform's own images, accounts, labels, containers and probes get in."""

import pytest
import yaml

from cleave.settings import SERVICES
from tests.kubernetes.test_chart import pod, render, template

pytestmark = pytest.mark.kubernetes

ONE, TWO = (f"sha256:{digit * 64}" for digit in "12")


def images(**values):
    return {role: pod(each)["containers"][0]["image"] for role, each in render("Deployment", **values).items()}


def test_a_role_s_image_follows_its_gpus_unless_it_names_one():
    found = images(image={"tag": "t"}, decode={"gpus": 1}, models=[{"model": "c/d", "decode": {"gpus": 0}}])
    assert [found[role] for role in ("gateway", "prefill", "decode", "d-decode")] == [
        f"{name}:t" for name in ("cleave-frontend", "cleave", "cleave-gpu", "cleave")
    ]
    assert images(decode={"gpus": 1, "image": {"repository": "mine", "tag": "t"}})["decode"] == "mine:t"


def test_a_digest_pins_every_role_that_names_no_version_of_its_own():
    own = {"gateway": {"image": {"digest": TWO}}, "controller": {"image": {"tag": "t"}}}
    assert images(image={"registry": "r.example", "digest": ONE}, redis={"image": {"digest": TWO}}, **own) == {
        **dict.fromkeys(SERVICES, f"r.example/cleave@{ONE}"),
        "gateway": f"r.example/cleave-frontend@{TWO}",
        "controller": "r.example/cleave-frontend:t",
        "redis": f"docker.io/library/redis@{TWO}",
    }


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        (f"image.digest={ONE},decode.gpus=1", "cleave and cleave-gpu"),
        ("image.digest=0.1.0", "digest"),
        ("serviceAccount.create=false", "name of your own account"),
        ("serviceAccount.create=false,serviceAccount.name=a,serviceAccount.annotations.b=c", "annotate that yourself"),
        ("ingress.path=llm", "path"),
        ("settings.redis-password=a", "redis-password"),
    ],
)
def test_mistakes_are_refused_by_name(assignment, message):
    assert message in template("--set", assignment).stderr


def test_common_labels_are_on_every_object_and_pod_and_change_no_selector():
    values = {
        "commonLabels": {"team": "007", "app.kubernetes.io/component": "mine"},
        "ingress": {"enabled": True},
        "serviceMonitor": {"enabled": True},
        "cache": {"persistent": True},
    }
    for item in filter(None, yaml.safe_load_all(template(values=values).stdout)):
        for part in (item, item.get("spec", {}).get("template", item)):
            assert part["metadata"]["labels"]["team"] == "007"
            assert part["metadata"]["labels"]["app.kubernetes.io/component"] != "mine"
        assert "team" not in str(item.get("spec", {}).get("selector"))


def test_the_account_is_annotated_or_is_the_user_s_own():
    annotations = {"identity.example/role": "reader"}
    accounts = render("ServiceAccount", serviceAccount={"annotations": annotations})
    assert [accounts[name]["metadata"].get("annotations") for name in ("services", "controller")] == [annotations, None]
    own = {"serviceAccount": {"create": False, "name": "mine"}}
    assert set(render("ServiceAccount", **own)) == {"controller"}
    assert {pod(each)["serviceAccountName"] for each in render("Deployment", **own).values()} == {
        "mine",
        "x-cleave-controller",
    }
    assert render("Pod", **own)["test"]["spec"]["serviceAccountName"] == "mine"


def test_added_containers_and_variables_come_in_order_and_pass_the_restricted_level(namespace):
    first, second, beside = ({"name": name, "image": "a"} for name in ("first", "second", "beside"))
    values = {
        "initContainers": [first],
        "envFrom": [{"secretRef": {"name": "all"}}],
        "decode": {
            "initContainers": [second | {"securityContext": {"readOnlyRootFilesystem": False}}],
            "sidecars": [beside],
            "envFrom": [{"configMapRef": {"name": "own"}}],
        },
    }
    namespace.apply(values | {"model": "a/b"})
    specs = {role: pod(namespace.get(f"deployments/x-cleave-{role}")) for role in ("decode", "gateway", "controller")}
    assert {
        role: [each["name"] for each in spec.get("initContainers", []) + spec["containers"]]
        for role, spec in specs.items()
    } == {
        "decode": ["first", "second", "decode", "beside"],
        "gateway": ["first", "gateway"],
        "controller": ["controller"],
    }
    assert [each["securityContext"]["readOnlyRootFilesystem"] for each in specs["decode"]["initContainers"]] == [
        True,
        False,
    ]
    assert specs["decode"]["containers"][0]["envFrom"] == values["envFrom"] + values["decode"]["envFrom"]


def test_a_probe_keeps_the_fields_that_are_not_given_and_has_one_handler():
    own = {"livenessProbe": {"tcpSocket": {"port": "peers"}}, "readinessProbe": {"httpGet": {"path": "/live"}}}
    deployments = render("Deployment", livenessProbe={"timeoutSeconds": 30}, decode=own)
    gateway, decode = (pod(deployments[role])["containers"][0] for role in ("gateway", "decode"))
    times = {"timeoutSeconds": 30, "periodSeconds": 10, "failureThreshold": 6}
    assert gateway["livenessProbe"] == times | {"httpGet": {"path": "/live", "port": "metrics"}}
    assert decode["livenessProbe"] == times | own["livenessProbe"]
    assert decode["readinessProbe"]["httpGet"] == {"path": "/live", "port": "metrics"}


def test_the_ingress_takes_a_path():
    ingress = {"enabled": True, "path": "/llm(/|$)(.*)", "pathType": "ImplementationSpecific"}
    (path,) = render("Ingress", ingress=ingress)["gateway"]["spec"]["rules"][0]["http"]["paths"]
    assert (path["path"], path["pathType"]) == (ingress["path"], ingress["pathType"])
