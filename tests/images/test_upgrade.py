"""The released chart and images are upgraded to these, under load."""

import pytest

from cleave.settings import SERVICES
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import until
from tests.images.node import ImageNode
from tests.kubernetes.plane import Namespace
from tests.kubernetes.test_pods import PROMPTS, TOKENS, Traffic, open_api

pytestmark = pytest.mark.images


def test_an_upgrade_from_the_last_release_loses_no_request(plane, network, images, released, folder, store):
    claims = {"models": folder / "models", "cache": store / "cache"}
    for file in tiny_checkpoint("llama", claims["models"] / "tiny").iterdir():
        file.chmod(0o644)
    values = {
        "model": "/models/tiny",
        "image": {"tag": "released"},
        # Shorter than a worker's start, so that a request which had to wait for one would be lost.
        "settings": {"served-model-name": ["tiny"], "threads": 1, "recovery-timeout": 10},
        "cache": {"existingClaim": "cache"},
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
        "decode": {"replicas": 2, "maxReplicas": 2},
        "prefill": {"maxReplicas": 1},
    }
    namespace = Namespace(plane)
    with ImageNode(namespace, folder, claims, network, images) as node:
        namespace.apply(values, chart=released / "helm/cleave")
        until(node.settled, 1800, node.logs)
        old_pods, api = node.pods(), open_api(node)
        with Traffic(api) as traffic:
            before = traffic.answers()
            traffic.start()
            namespace.apply({"image": {"tag": "next"}}, "--reuse-values")
            until(node.settled, 1800, node.logs)
            count = len(traffic.replies)
            until(lambda: len(traffic.replies) > count + len(PROMPTS))
        after = traffic.answers()

        print(f"{len(traffic.replies)} streams during the upgrade. The releases' tokens are equal: {before == after}")
        assert [reply for _, reply in traffic.replies if isinstance(reply, Exception)] == []
        assert all(len(reply) == TOKENS and reply in (before[asked], after[asked]) for asked, reply in traffic.replies)
        replaced = [pod for pod in old_pods if pod.leaving]
        assert {pod.role for pod in replaced} == {*SERVICES, "controller"}
        assert [pod.exit_code for pod in replaced] == [0] * len(replaced)
        assert not node.dropped()
        assert "Succeeded" in namespace.helm("test", "x")
        api.wait_idle()
