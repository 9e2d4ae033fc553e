"""The alerts and the Compose file, as their own tools read them."""

import json
import os
import shutil
import subprocess

import pytest

from cleave.cli.options import variable_name
from cleave.settings import SERVICES, Settings
from tests.kubernetes.monitoring import ALERTS
from tests.kubernetes.tools import ROOT, tool

pytestmark = pytest.mark.kubernetes

PREFILL, DECODE, OTHER_DECODE = (
    f'cleave_draining{{role="{role}", model="{model}"}}'
    for role, model in (("prefill", "a"), ("decode", "a"), ("decode", "b"))
)
# Each alert, with series that must raise it once, and series that must not.
CASES = {
    "CleaveRoleMissing": ({DECODE: "0x5 stale"}, {DECODE: "0x60"}),
    "CleaveRoleMissing for one of two models": (
        {PREFILL: "0x60", DECODE: "0x5 stale", OTHER_DECODE: "0x60"},
        {DECODE: "0x5 stale", OTHER_DECODE: "0x60"},  # it was removed
    ),
    "CleaveRequestsFail": (
        {'cleave_requests_total{outcome="ok"}': "0+90x60", 'cleave_requests_total{outcome="unavailable"}': "0+9x60"},
        {'cleave_requests_total{outcome="invalid_request"}': "0+9x60"},
    ),
    "CleaveOverloaded": (
        {
            'cleave_requests_total{outcome="ok", model="a"}': "0+9000x60",
            'cleave_requests_total{outcome="overloaded", model="b"}': "0+9x60",
        },
        {'cleave_requests_total{outcome="ok"}': "0+900x60", 'cleave_requests_total{outcome="overloaded"}': "0+1x60"},
    ),
    "CleaveKvFull": (
        {'cleave_kv_blocks_held{role="decode"}': "95x60", 'cleave_kv_blocks_capacity{role="decode"}': "100x60"},
        {'cleave_kv_blocks_held{role="decode"}': "70x60", 'cleave_kv_blocks_capacity{role="decode"}': "100x60"},
    ),
    "CleaveKvFetchesFail": (
        {'cleave_kv_computed_tokens_total{reason="failed"}': "0+9x60", "cleave_prompt_tokens_total": "0+90x60"},
        {'cleave_kv_computed_tokens_total{reason="miss"}': "0+90x60", "cleave_prompt_tokens_total": "0+90x60"},
    ),
    "CleaveNoLeader": (
        {'cleave_controller_leader{pod="a"}': "0x60"},
        {'cleave_controller_leader{pod="a"}': "0x60", 'cleave_controller_leader{pod="b"}': "1x60"},
    ),
}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which conda-forge does not have")
def test_alerts_fire_on_trouble_and_not_otherwise(tmp_path):
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert.split()[0]}", alertstate="firing"}}) or vector(0)',
                    "eval_time": "40m",
                    "exp_samples": [{"labels": "{}", "value": firing}],
                }
            ],
        }
        for alert, cases in CASES.items()
        for firing, series in zip((1, 0), cases, strict=True)
    ]
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yaml"], check=True)


def test_compose_names_real_settings_and_needs_its_secrets():
    command = [tool("docker-compose", "compose"), "--file", ROOT / "deploy/compose.yaml", "config", "--format", "json"]
    secrets = dict.fromkeys(("CLEAVE_API_KEY", "CLEAVE_CLUSTER_SECRET", "REDIS_PASSWORD"), "s" * 20)
    services = json.loads(subprocess.check_output(command, env=os.environ | secrets))["services"]
    assert {role: services[role]["command"] for role in SERVICES} == {role: [role] for role in SERVICES}
    named = {name for role in SERVICES for name in services[role]["environment"] if name.startswith("CLEAVE_")}
    assert named <= set(map(variable_name, Settings.model_fields))
    refused = subprocess.run(command, env=os.environ | secrets | {"CLEAVE_API_KEY": ""}, capture_output=True, text=True)
    assert "CLEAVE_API_KEY" in refused.stderr
