"""The queries of the dashboard and the alerts, and a real Prometheus to put them to."""

import json

import httpx
import yaml

from tests.cluster.launch import Process, free_port
from tests.kubernetes.tools import ROOT, tool

ALERTS = ROOT / "deploy/alerts.yaml"


def dashboard_queries(model):
    panels = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [
        query.replace("$job", "cleave").replace("$model", model).replace("$__rate_interval", "5m") for query in queries
    ]


def alert_queries():
    return [rule["expr"] for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


class Prometheus(Process):
    def __init__(self, pods, folder):
        targets = [f"{pod.address}:{pod.port('metrics')}" for pod in pods]
        config = {
            "global": {"scrape_interval": "2s"},
            "rule_files": [str(ALERTS)],  # it does not start if one is malformed
            "scrape_configs": [{"job_name": "cleave", "static_configs": [{"targets": targets}]}],
        }
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        self._address = f"127.0.0.1:{free_port()}"
        flags = {
            "config.file": folder / "prometheus.yaml",
            "storage.tsdb.path": folder / "samples",
            "web.listen-address": self._address,
        }
        super().__init__([tool("prometheus", "prometheus"), *(f"--{flag}={value}" for flag, value in flags.items())])
        self.wait_for("ready to receive")

    def query(self, text):
        answer = httpx.get(f"http://{self._address}/api/v1/query", params={"query": text}, timeout=60).json()
        assert answer["status"] == "success", (text, answer)
        return answer["data"]["result"]
