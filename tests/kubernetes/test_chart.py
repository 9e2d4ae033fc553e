"""What the chart renders, and what it refuses."""

import itertools
import json
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from cleave.cli.options import SettingsCommand
from cleave.controller.settings import ControllerSettings
from cleave.settings import MODEL_SERVICES, SERVICES, WORKERS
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


def read(deployment):
    """The settings that its process makes of its variables."""
    (role,) = pod(deployment)["containers"][0]["args"]
    given = {name: expand(text, {}) for name, text in variables(deployment).items() if isinstance(text, str)}
    seen = []
    command = SettingsCommand(role, role, "", seen.append, model=ControllerSettings)
    result = CliRunner().invoke(command, env=given)
    assert seen, result.output
    return seen[0]


def fleets(deployments):
    return {fleet.deployment.removeprefix("x-cleave-"): fleet for fleet in read(deployments["controller"]).fleets()}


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
        ("models[0].name=c", "model"),
        ("models[0].model=c/d,models[0].decode.replica=2", "replica"),
        ("models[0].model=c/d,models[0].settings.rate-limit=2", "rate-limit"),
        ("models[0].model=c/d,models[0].controller.settings.gpu-budget=2", "gpu-budget"),
        ("models[0].model=a/b", "Two models are called a/b"),
        ("models[0].model=c/d,models[1].model=e/D", "e/D: give it a name"),
        ("models[0].model=c/d,models[0].name=东京", "东京: give it a name"),
        ("models[0].model=c/d,models[0].decode.replicas=9", "c/d: decode.replicas is above"),
        ("models[0].model=c/d,decode.gpus=2,controller.settings.gpu-budget=3", "less than the 4 GPUs"),
        ("model=,models[0].model=c/d,revision=r", "revision describes one model"),
        ("model=,models[0].model=c/d,preprocessor.settings.chat-template=t", "chat-template describes one model"),
        ("kvTiers.disk.persistent=true", "without kvTiers.disk.enabled"),
        ("kvTiers.hostMemory=4GB", "hostMemory"),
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
    assert {name: fleet.gpus for name, fleet in fleets(deployments).items()} == {"prefill": 0, "decode": 2}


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
    assert set(fleets(deployments)) == {"prefill"}


def test_the_tiers_reach_the_workers_with_their_memory_and_volume():
    values = {"kvTiers": {"hostMemory": "1.5Gi", "disk": {"enabled": True, "size": "10G"}}, "decode": {"gpus": 1}}
    deployments = render("Deployment", **values)
    for role, host in (("prefill", 0), ("decode", 3 << 29)):
        settings, (container,) = read(deployments[role]), pod(deployments[role])["containers"]
        assert (settings.kv_host_bytes, settings.kv_disk_bytes) == (host, 9 * 10**9)
        assert {"name": "kv-tier", "mountPath": str(settings.kv_disk_dir.parent)} in container["volumeMounts"]
        assert {"name": "kv-tier", "emptyDir": {"sizeLimit": "10G"}} in pod(deployments[role])["volumes"]
        memory = {amounts["memory"] for amounts in container["resources"].values()}
        assert memory == {str((4 << 30) + host) if host else "4Gi"}
    assert "kv-tier" not in json.dumps([deployments["preprocessor"], render("Deployment")])

    values["kvTiers"]["disk"]["persistent"] = True
    claim = {"claimName": render("PersistentVolumeClaim", **values)["kv"]["metadata"]["name"]}
    assert {"name": "kv-tier", "persistentVolumeClaim": claim} in pod(render("Deployment", **values)["decode"])[
        "volumes"
    ]


def test_adapters_and_json_settings_may_be_written_as_yaml():
    modules = ["sql=org/sql", {"name": "law", "path": "/my adapters/a,b"}]
    deployments = render("Deployment", settings={"lora-modules": modules, "hf-overrides": {"rope_theta": 5}})
    for role in ("preprocessor", "prefill", "decode"):
        settings = read(deployments[role])
        assert [settings.lora_modules[0], json.loads(settings.lora_modules[1])] == modules
        assert json.loads(settings.hf_overrides) == {"rope_theta": 5}


def test_a_listed_model_inherits_the_values_and_its_own_win():
    entry = {
        "name": "Chat_2",
        "model": "c/d",
        "settings": {"max-num-seqs": 3, "max-model-len": None, "served-model-name": ["alias"]},
        "prefill": {"gpus": 0, "settings": {"max-num-seqs": 4}},
        "decode": {"maxReplicas": 9},
        "controller": {"settings": {"target-kv-use": 0.5}},
    }
    deployments = render(
        "Deployment",
        revision="r",
        settings={"max-num-seqs": 1, "max-model-len": 99, "block-size": 32, "lora-modules": ["sql=org/sql"]},
        prefill={"gpus": 1},
        decode={"gpus": 2, "settings": {"max-num-seqs": 2}},
        models=[entry, {"model": "org/MiniLM-L6.v2", "decode": {"enabled": False}}],
    )
    workers = ("prefill", "decode", "chat-2-prefill", "chat-2-decode", "minilm-l6-v2-prefill")
    assert [read(deployments[name]).max_num_seqs for name in workers] == [1, 2, 4, 3, 1]
    own = read(deployments["chat-2-decode"])
    assert (own.model, own.revision, own.model_names, own.deployment) == ("c/d", None, ("Chat_2", "alias"), "Chat_2")
    assert (own.max_model_len, own.block_size, own.lora_modules) == (None, 32, ())
    assert {
        name: (each.model, each.gpus, each.max, each.target_kv_use) for name, each in fleets(deployments).items()
    } == {
        "prefill": ("a/b", 1, 4, 0.7),
        "decode": ("a/b", 2, 4, 0.7),
        "chat-2-prefill": ("Chat_2", 0, 4, 0.5),
        "chat-2-decode": ("Chat_2", 2, 9, 0.5),
        "minilm-l6-v2-prefill": ("org/MiniLM-L6.v2", 1, 4, 0.7),
    }
    assert "minilm-l6-v2-postprocessor" not in deployments
    assert read(deployments["gateway"]).default_model == "a/b"


def test_adding_a_model_restarts_no_other_and_no_selector_takes_its_pods():
    one, two, three = (
        render("Deployment", models=[{"model": f"a/{name}"} for name in names]) for names in ("", "c", "cd")
    )
    assert {name for name in one if one[name] != two[name]} == {"gateway", "controller"}
    assert {name for name in two if two[name] != three[name]} == {"controller"}
    for name, deployment in three.items():
        selector = deployment["spec"]["selector"]["matchLabels"].items()
        labels = {other: each["spec"]["template"]["metadata"]["labels"] for other, each in three.items()}
        assert [other for other in three if selector <= labels[other].items()] == [name]


def test_with_nixl_only_workers_may_reach_any_port_of_a_worker():
    rules = render("NetworkPolicy", settings={"kv-transport": "nixl"})["decode"]["spec"]["ingress"]
    (rule,) = (rule for rule in rules if "port" not in rule["ports"][0])
    assert rule["from"][0]["podSelector"]["matchExpressions"][0]["values"] == ["prefill", "decode"]


def test_network_policies_admit_the_calls_of_a_request_and_no_others():
    policies, deployments = (render(kind, models=[{"model": "c/d"}]) for kind in ("NetworkPolicy", "Deployment"))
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
    expected = {("gateway", "redis", "redis"), ("controller", "redis", "redis")}
    for model in ("", "d-"):
        workers = [model + role for role in WORKERS]
        expected |= {
            *(("gateway", model + role, "peers") for role in MODEL_SERVICES),
            (f"{model}postprocessor", f"{model}decode", "peers"),
            (f"{model}prefill", f"{model}preprocessor", "peers"),
            *itertools.product(workers, workers, ("peers", "kv")),
            *((model + role, "redis", "redis") for role in MODEL_SERVICES),
        }
    assert calls == expected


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
