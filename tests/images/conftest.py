"""The images, built once for the run, and for each module a network with a control plane in it."""

import contextlib
import os
import tempfile
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.checkpoint.test_hub import Routes, digest
from tests.cluster.launch import SMOL
from tests.images.building import REDIS, Images, run
from tests.images.network import ROUTER, Network
from tests.kubernetes.plane import ControlPlane
from tests.kubernetes.tools import ROOT, tool

RELEASED = "d513142"  # 0.1.0
TARGETS = {"cleave": "worker", "cleave-frontend": "frontend"}


@contextlib.contextmanager
def open_folder():
    """One that the containers' users can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory(prefix="cleave-images-") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def folder():
    with open_folder() as path:
        yield path


@pytest.fixture(scope="session")
def store():
    """Holds the images and the cache volume. What is in CLEAVE_IMAGES_DIR is kept, and not built again."""
    with open_folder() as path:
        yield Path(os.environ.get("CLEAVE_IMAGES_DIR", path))


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    source = tmp_path_factory.mktemp("released")
    run("git", "-C", ROOT, "archive", "--output", source / "all.tar", RELEASED)
    run("tar", "--extract", "--file", "all.tar", cwd=source)
    return source


@pytest.fixture(scope="session")
def images(store, released):
    """By the names that the chart calls them."""
    built = Images(store)
    return {REDIS: built.redis()} | {
        f"{name}:{tag}": built.cleave(source, target, tag)
        for tag, source in (("released", released), ("next", ROOT))
        for name, target in TARGETS.items()
    }


@pytest.fixture(scope="session")
def hub_files(tmp_path_factory, smol):
    root = tmp_path_factory.mktemp("hub")
    (root / SMOL).parent.mkdir()
    (root / SMOL).symlink_to(smol)
    for file in (root / SMOL).iterdir():
        digest(file)  # or the first callers would time out
    return root


@pytest.fixture(scope="module")
def network(images, hub_files):
    """Nothing can be downloaded from inside it, so all that must be comes first."""
    tool("helm"), tool("docker-compose", "compose")
    with Network() as inside:
        yield inside


@pytest.fixture(scope="module")
def hub(network, hub_files):
    """The URL from which containers download the model."""
    with ThreadingHTTPServer((ROUTER, 0), Routes) as server:
        server.root, server.asked = hub_files, []
        threading.Thread(target=server.serve_forever).start()
        yield f"http://{ROUTER}:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def plane(network, tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane"), ROUTER) as running:
        running.start()
        yield running
