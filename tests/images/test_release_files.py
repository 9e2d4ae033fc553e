"""The release workflow, and the lock file for each platform that it builds."""

import os
import sys

import pytest
import yaml

from tests.images.building import run
from tests.kubernetes.tools import ROOT, tool

pytestmark = pytest.mark.images

WORKFLOW = ROOT / ".github/workflows/release.yaml"


def test_the_workflow_passes_actionlint_and_names_real_stages():
    run(tool("actionlint", "actionlint"), "-shellcheck", tool("shellcheck", "actionlint"), WORKFLOW)
    for image in yaml.safe_load(WORKFLOW.read_text())["jobs"]["images"]["strategy"]["matrix"]["include"]:
        assert f" AS {image['target']}\n" in (ROOT / "deploy" / image["file"]).read_text()


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_every_locked_package_has_a_wheel(machine, tmp_path):
    options = ["--frozen", "--no-dev", "--no-install-project", "--no-build", "--dry-run", "--python", sys.executable]
    environment = os.environ | {"UV_PROJECT_ENVIRONMENT": str(tmp_path / "venv")}
    run("uv", "sync", *options, f"--python-platform={machine}-manylinux_2_36", cwd=ROOT, env=environment)
