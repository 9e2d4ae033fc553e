"""A real control plane: etcd, kube-apiserver and kube-controller-manager."""

import base64
import contextlib
import json
import os
import secrets
import ssl
import subprocess
import tempfile

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.cluster.launch import Process, free_port, until
from tests.kubernetes.tools import CHART, tool

_GROUPS = {
    "deployments": "apis/apps/v1",
    "replicasets": "apis/apps/v1",
    "leases": "apis/coordination.k8s.io/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
}
_CONTROLLERS = "deployment,replicaset,garbagecollector,serviceaccount,disruption,pvc-protection"


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder, address="127.0.0.1"):
        super().__init__()
        self.folder, self._address = folder, address
        self.url = f"https://{address}:{free_port()}"
        self.certificate = folder / "certificates/apiserver.crt"

    def start(self):
        token, key, tokens = secrets.token_hex(16), self.folder / "accounts.key", self.folder / "tokens.csv"
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        pem = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        key.write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*pem))
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._run(
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
            unsafe_no_fsync="true",
        )
        server = self._run(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address=self._address,
            advertise_address=self._address,
            endpoint_reconciler_type="none",
            secure_port=self.url.rpartition(":")[2],
            cert_dir=self.certificate.parent,
            token_auth_file=tokens,
            authorization_mode="RBAC",
            service_account_issuer=self.url,
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/16",
        )
        server.wait_for("Serving securely")
        self.api = self.enter_context(self.client(token))
        until(lambda: self.api.get("/readyz").is_success, 300, lambda: server.log)
        self.kubeconfig = self.write_kubeconfig(token)
        self._run(
            "kube-controller-manager",
            kubeconfig=self.kubeconfig,
            secure_port=0,
            leader_elect="false",
            controllers=_CONTROLLERS,
        )

    def client(self, token):
        trust = ssl.create_default_context(cafile=self.certificate)
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=self.url, verify=trust, headers=headers, timeout=60, trust_env=False)

    def write_kubeconfig(self, token):
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path.write_text(json.dumps(config))
        return path

    def _run(self, program, **flags):
        words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        return self.enter_context(Process([tool(program), *words]))


class Namespace:
    """A new namespace that enforces the `restricted` Pod Security level, for one release named x."""

    def __init__(self, plane):
        self.plane, self.name = plane, f"test-{secrets.token_hex(3)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        body = {"metadata": {"name": self.name, "labels": labels}}
        plane.api.post("/api/v1/namespaces", json=body).raise_for_status()

    def path(self, resource):
        return f"/{_GROUPS.get(resource.partition('/')[0], 'api/v1')}/namespaces/{self.name}/{resource}"

    def call(self, method, resource, body=None):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self.plane.api.request(method, self.path(resource), json=body, headers=headers)
        assert response.is_success or response.status_code == 404, response.text
        return response.json() if response.is_success else None

    def get(self, resource):
        return self.call("GET", resource)

    def items(self, kind, role=None):
        return [item for item in self.get(kind)["items"] if role in (None, role_of(item))]

    def replicas(self, role):
        return self.get(f"deployments/x-cleave-{role}")["spec"]["replicas"]

    def secret(self, key, name="x-cleave-secrets"):
        return base64.b64decode(self.get(f"secrets/{name}")["data"][key]).decode()

    def token(self, account):
        return self.call("POST", f"serviceaccounts/{account}/token", {"spec": {}})["status"]["token"]

    def helm(self, *arguments):
        homes = {f"HELM_{kind}_HOME": str(self.plane.folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
        command = [tool("helm"), "--kubeconfig", self.plane.kubeconfig, "--namespace", self.name, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | homes)
        assert result.returncode == 0, result.stderr
        assert "PodSecurity" not in result.stderr, result.stderr
        return result.stdout

    def apply(self, values, *arguments, chart=CHART):
        """Installs or upgrades the release."""
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(values, file)
            file.flush()
            return self.helm("upgrade", "--install", "x", chart, *arguments, "--values", file.name)


def role_of(item):
    return item["metadata"].get("labels", {}).get("app.kubernetes.io/component")
