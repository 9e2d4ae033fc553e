"""What the images hold."""

import pytest

pytestmark = pytest.mark.images


def packages(image):
    return {path.name.partition("-")[0] for path in image.root.glob("opt/cleave/lib/*/site-packages/*.dist-info")}


def test_only_the_workers_image_holds_paddle_and_neither_holds_tools(images):
    frontend, worker = images["cleave-frontend:next"], images["cleave:next"]
    for name, image in (("cleave-frontend", frontend), ("cleave", worker)):
        print(f"{name}: {image.size() / 1e6:.0f} MB, of which {image.size('opt/cleave') / 1e6:.0f} in /opt/cleave")
        assert image.config["User"] == "10001:10001"
        assert not packages(image) & {"pytest", "mypy", "uv"}
    assert packages(worker) - packages(frontend) >= {"paddlepaddle", "numba", "llvmlite"}
    assert not list(frontend.root.rglob("paddle*/"))
