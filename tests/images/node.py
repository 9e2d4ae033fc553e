"""Stands in for a kubelet, kube-proxy and a network plugin: runs a namespace's pods from their images."""

import time
from urllib.parse import urlsplit

from tests.images.containers import Container, Sandbox, make_volume
from tests.images.network import forward
from tests.images.policies import rules, selects
from tests.kubernetes.node import Node, RunningPod, expand


class ImagePod(RunningPod):
    def _launch(self):
        node, self.began, self.ready_after = self._node, time.monotonic(), None
        self.address = next(node.network.addresses)
        self.sandbox = Sandbox(node.network, self._folder, self.address, node.addresses())
        node.connect(self)
        self._volumes = {volume["name"]: self._volume(volume) for volume in self.spec.get("volumes", [])}
        for container in self.spec.get("initContainers", []):
            assert self._start(container).wait() == 0, self.log
        self.sidecars = list(map(self._start, self.spec["containers"][1:]))
        return self._start(self.container)

    def probe(self):
        super().probe()
        if self.ready and self.ready_after is None:
            self.ready_after = time.monotonic() - self.began

    def kill(self):
        for sidecar in self.sidecars:
            sidecar.kill()
            sidecar.wait()
        super().kill()

    def _start(self, container):
        image, security = self._node.images[container["image"]], self.spec["securityContext"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        api = urlsplit(self._node.namespace.plane.url)
        variables = {"KUBERNETES_SERVICE_HOST": api.hostname, "KUBERNETES_SERVICE_PORT": str(api.port)}
        variables |= self.variables(container)
        command = container.get("command") or image.config["Entrypoint"]
        words = [expand(word, variables) for word in command + container.get("args", [])]
        mounts = {
            mount["mountPath"]: (self._volumes[mount["name"]], mount.get("readOnly", False))
            for mount in container.get("volumeMounts", [])
        }
        return Container(self.sandbox, image, words, variables, security["runAsUser"], security["runAsGroup"], mounts)

    def _volume(self, volume):
        namespace, group = self._node.namespace, self.spec["securityContext"].get("fsGroup", 0)
        if claim := volume.get("persistentVolumeClaim"):
            return make_volume(self._node.claims[claim["claimName"]], 0, group, 0o2775)
        folder = make_volume(self._folder / volume["name"], 0, group, 0o2777)
        if "emptyDir" not in volume:
            assert volume["name"].startswith("kube-api-access-"), volume
            (folder / "token").write_text(namespace.token(self.spec["serviceAccountName"]))
            (folder / "ca.crt").write_bytes(namespace.plane.certificate.read_bytes())
            (folder / "namespace").write_text(namespace.name)
        return folder


class ImageNode(Node):
    """`images` gives each image by the name that pods call it."""

    def __init__(self, namespace, folder, claims, network, images):
        super().__init__(namespace, folder, claims)
        self.network, self.images, self._connected = network, images, []
        self._labels = namespace.plane.api.get(f"/api/v1/namespaces/{namespace.name}").json()["metadata"]["labels"]

    def addresses(self):
        return {each["metadata"]["name"]: each["spec"]["clusterIP"] for each in self.namespace.items("services")}

    def service(self, name):
        return self.addresses()[name]

    def connect(self, pod):
        """A pod's rules stand before its first process does."""
        self._connected.append(pod)
        self._set_rules()

    def dropped(self):
        """The calls that a policy has refused, each as two pods and a port."""
        pods = {pod.address: pod for pod in self._connected}
        return {
            (pods[caller], pods.get(called), port) for caller, called, port in self.network.dropped() if caller in pods
        }

    def _start(self, manifest):
        return ImagePod(manifest, self)

    def _tick(self):
        super()._tick()
        self._set_rules()

    def _set_rules(self):
        services, policies = [], [each["spec"] for each in self.namespace.items("networkpolicies")]
        for spec in (each["spec"] for each in self.namespace.items("services")):
            serving = [
                pod for pod in self.pods() if pod.ready and selects({"matchLabels": spec["selector"]}, pod.labels)
            ]
            for port in spec["ports"] if serving else ():
                targets = [(pod.address, pod.port(port["targetPort"])) for pod in serving]
                services.append(forward(spec["clusterIP"], port["port"], targets))
        filters = {way: list(rules(way, policies, self._connected, self._labels)) for way in ("Ingress", "Egress")}
        self.network.set_rules(services=services, **filters)
