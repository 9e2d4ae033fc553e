"""What the chart renders, and what it refuses."""

import json
import subprocess

import pytest
import yaml

from cleave.settings import SERVICES
from tests.kubernetes.node import expand
from tests.kubernetes.plane import role_of
from tests.kubernetes.tools import CHART, ROOT, tool

pytestmark = pytest.mark.kubernetes


def template(*arguments, values=None, release="x"):
    command = [tool("helm"), "template", release, CHART, "--values", "-", *arguments]
    return subprocess.run(command, input=json.dumps({"model": "a/b"} | (values or {})), capture_output=True, text=True)


def render(kind, release="x", **values):
    """The objects of one kind, by role."""
    result = template(values=values, release=release)
    assert result.returncode == 0, result.stderr
    return {role_of(item): item for item in yaml.safe_load_all(result.stdout) if item and item["kind"] == kind}


def pod(deployment):
    return deployment["spec"]["template"]["spec"]


def variables(deployment):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in pod(deployment)["containers"][0]["env"]}


@pytest.mark.parametrize("example", sorted((ROOT / "deploy/values").iterdir()), ids=lambda path: path.stem)
def test_examples_pass_lint(example):
    subprocess.run([tool("helm"), "lint", "--strict", CHART, "--values", example], check=True)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("modle=a", "modle"),
        ("decode.replica=2", "replica"),
        ("decode.resources.limit.cpu=1", "limit"),
        ("decode.resources.limits.memory=4GB", "memory"),
        ("settings.max-model-length=5", "max-model-length"),
        ("settings.quantization=int3", "quantization"),
        ("settings.port=80", "port"),
        ("gateway.settings.threads=2", "threads"),
        ("controller.settings.target-kv-use=70", "target-kv-use"),
        ("model=", "model is needed"),
        ("decode.replicas=9", "above decode.maxReplicas"),
        ("controller.settings.gpu-budget=2", "no effect"),
        ("controller.settings.gpu-budget=2,decode.gpus=4", "less than the 4 GPUs"),
        ("decode.gpus=1,settings.tensor-parallel-size=2", "a GPU for each rank"),
        ("settings.gpu-ids[0]=1", "gpu-ids"),
        ("prefill.enabled=false,decode.enabled=false", "nothing would run"),
        ("httpRoute.enabled=true", "parentRefs"),
        ("auth.apiKeys[0]=a b", "apiKeys"),
    ],
)
def test_mistakes_are_refused_by_name(assignment, message):
    result = template("--set", assignment)
    assert result.returncode
    assert message in result.stderr


def test_only_what_the_controller_scales_has_no_replicas():
    assert {role for role, each in render("Deployment").items() if "replicas" not in each["spec"]} == {
        "prefill",
        "decode",
    }
    fixed = render("Deployment", controller={"enabled": False}, decode={"replicas": 7})
    assert fixed["decode"]["spec"]["replicas"] == 7
    assert "controller" not in fixed


def test_settings_reach_only_their_readers_and_a_role_may_override_them():
    settings = {"max-num-seqs": 8, "enable-prefix-caching": True, "max-media-pixels": 64_000_000}
    own = {"settings": {"max-num-seqs": 2, "enable-prefix-caching": False}}
    env = {role: variables(each) for role, each in render("Deployment", settings=settings, decode=own).items()}
    assert {role: each["CLEAVE_MAX_NUM_SEQS"] for role, each in env.items() if "CLEAVE_MAX_NUM_SEQS" in each} == {
        "prefill": "8",
        "decode": "2",
    }
    assert env["decode"]["CLEAVE_ENABLE_PREFIX_CACHING"] == "false"
    assert env["preprocessor"]["CLEAVE_MAX_MEDIA_PIXELS"] == "64000000"


def test_text_in_a_setting_stays_text():
    text = 'a: "{{ b }}"\n---\n$(REDIS_PASSWORD) $$ <东京> \\n'
    value = variables(render("Deployment", settings={"chat-template": text})["preprocessor"])["CLEAVE_CHAT_TEMPLATE"]
    assert expand(value, {"REDIS_PASSWORD": "leaked"}) == text


def test_each_secret_reaches_only_those_who_need_it():
    deployments = render("Deployment", hub={"token": "hf_abc"}, auth={"apiKeys": ["sk-abc"], "adminApiKeys": ["x_abc"]})

    def holders(name):
        return {role for role, each in deployments.items() if name in variables(each)}

    assert holders("CLEAVE_API_KEY") == holders("CLEAVE_ADMIN_API_KEY") == {"gateway"}
    assert holders("CLEAVE_CLUSTER_SECRET") == set(SERVICES)
    assert holders("HF_TOKEN") == set(SERVICES) - {"gateway"}
    assert "_abc" not in json.dumps(deployments)
    assert {role for role, each in deployments.items() if pod(each)["automountServiceAccountToken"]} == {"controller"}


def test_a_new_key_restarts_only_the_gateways_and_new_code_spares_redis():
    before = render("Deployment")

    def restarted(**values):
        return {role for role, each in render("Deployment", **values).items() if each != before[role]}

    assert restarted(auth={"apiKeys": ["new"]}) == restarted(auth={"adminApiKeys": ["new"]}) == {"gateway"}
    assert restarted(image={"tag": "next"}) == {*SERVICES, "controller"}
    assert restarted(revision="next") == set(SERVICES) - {"gateway"}


def test_allowed_hosts_take_in_the_service_s_names_and_the_ingress():
    settings = {"allowed-hosts": ["llm.example"], "allowed-origins": ["https://a.example", "https://b.example"]}
    given = variables(
        render("Deployment", settings=settings, ingress={"enabled": True, "host": "in.example"})["gateway"]
    )
    assert given["CLEAVE_ALLOWED_ORIGINS"] == "https://a.example,https://b.example"
    assert {"llm.example", "in.example", "x-cleave-gateway"} < set(given["CLEAVE_ALLOWED_HOSTS"].split(","))
    assert "CLEAVE_ALLOWED_HOSTS" not in variables(render("Deployment")["gateway"])


def test_drains_fit_the_grace_period():
    deployments = render("Deployment", settings={"grace-period": 100.5}, decode={"settings": {"grace-period": 900}})
    for role in SERVICES:
        env, spec = variables(deployments[role]), pod(deployments[role])
        drain = float(env["CLEAVE_GRACE_PERIOD"]) + float(env.get("CLEAVE_SHUTDOWN_DELAY", 0))
        assert drain + 5 < spec["terminationGracePeriodSeconds"] < drain + 15


def test_gpus_and_shared_memory_are_per_role():
    deployments = render("Deployment", decode={"gpus": 2, "sharedMemory": "1Gi"})
    assert pod(deployments["decode"])["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in pod(deployments["decode"])[
        "volumes"
    ]
    assert "nvidia" not in json.dumps(deployments["prefill"])
    assert variables(deployments["controller"])["CLEAVE_DECODE_GPUS"] == "2"


def test_a_group_on_gpus_gets_shared_memory_and_host_namespaces_are_given_only_on_request():
    prefill = {"gpus": 2, "settings": {"tensor-parallel-size": 2}, "hostIPC": True, "hostPID": True}
    deployments = render("Deployment", settings={"device": "gpu"}, prefill=prefill, decode={"gpus": 1})
    for role, grouped in (("prefill", True), ("decode", False)):
        env, spec = variables(deployments[role]), pod(deployments[role])
        assert (env["CLEAVE_DEVICE"], env.get("CLEAVE_THREADS")) == ("gpu", None)
        assert env.get("CLEAVE_TENSOR_PARALLEL_SIZE", "1") == str(1 + grouped)
        assert ("shm" in [volume["name"] for volume in spec["volumes"]]) == grouped
        assert spec.get("hostIPC", False) == spec.get("hostPID", False) == grouped


def test_a_share_of_null_is_left_to_the_default():
    deployments = render("Deployment", settings={"gpu-memory-utilization": None})
    assert "CLEAVE_GPU_MEMORY_UTILIZATION" not in variables(deployments["decode"])


def test_an_outside_redis_replaces_the_charts():
    deployments = render("Deployment", redis={"existingSecret": "mine"})
    assert "redis" not in deployments
    assert variables(deployments["decode"])["CLEAVE_REDIS_URL"] == {"secretKeyRef": {"name": "mine", "key": "url"}}


def test_an_embedding_model_has_no_decode_side():
    deployments = render("Deployment", decode={"enabled": False})
    assert set(deployments) == {"gateway", "preprocessor", "prefill", "controller", "redis"}
    assert "CLEAVE_DECODE_DEPLOYMENT" not in variables(deployments["controller"])


def test_network_policies_admit_the_calls_of_a_request_and_no_others():
    policies, deployments = render("NetworkPolicy"), render("Deployment")
    assert set(policies) == set(deployments)
    calls, open_ports = set(), set()
    for role, policy in policies.items():
        named = {port["name"] for port in pod(deployments[role])["containers"][0]["ports"]}
        for rule in policy["spec"]["ingress"]:
            for port in (each["port"] for each in rule["ports"]):
                assert port in named
                if "from" not in rule:
                    open_ports.add((role, port))
                elif port != "metrics":
                    (callers,) = rule["from"][0]["podSelector"]["matchExpressions"]
                    calls |= {(caller, role, port) for caller in callers["values"]}
    assert open_ports == {("gateway", "http"), ("gateway", "grpc")}
    assert calls == {
        ("gateway", "preprocessor", "peers"),
        ("gateway", "postprocessor", "peers"),
        ("gateway", "prefill", "peers"),
        ("postprocessor", "decode", "peers"),
        ("decode", "prefill", "peers"),
        ("decode", "prefill", "kv"),
        ("prefill", "preprocessor", "peers"),
        *((role, "redis", "redis") for role in (*SERVICES, "controller")),
    }


def test_routes_and_monitors_point_at_services_that_exist():
    values = {
        "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]},
        "serviceMonitor": {"enabled": True},
        "service": {"port": 80},
    }
    services = render("Service", **values)
    (backend,) = render("HTTPRoute", **values)["gateway"]["spec"]["rules"][0]["backendRefs"]
    assert backend == {"name": services["gateway"]["metadata"]["name"], "port": 80}
    selector = render("ServiceMonitor", **values)["metrics"]["spec"]["selector"]["matchLabels"]
    assert [role for role, each in services.items() if selector.items() <= each["metadata"]["labels"].items()] == [
        "metrics"
    ]


def test_the_longest_release_name_gives_valid_names():
    names = {each["metadata"]["name"] for each in render("Deployment", release="r" * 53).values()}
    assert len(names) == 7
    assert max(map(len, names)) <= 63
