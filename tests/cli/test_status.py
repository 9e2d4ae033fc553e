"""`cleave status` against a running cluster."""

import json

from click.testing import CliRunner

from cleave.cli.main import main
from tests.cluster.launch import SMOL, free_port


def status(url, *arguments):
    return CliRunner().invoke(main, ["status", "--url", url, *arguments], catch_exceptions=False)


def test_every_member_has_a_row(cluster):
    done = status(cluster.url)

    heading, _, *rows = done.stdout.splitlines()
    assert (done.exit_code, heading) == (0, f"{SMOL}: ready")
    assert [row.split()[0] for row in rows] == ["gateway", "preprocessor", "postprocessor", "prefill", "decode"]
    assert {row.split()[3] for row in rows} == {str(member["pid"]) for member in cluster.members()}


def test_json_is_for_scripts(cluster):
    view = json.loads(status(cluster.url, "--json").stdout)
    assert (view["ready"], view["models"], len(view["members"])) == (True, [SMOL], 5)


def test_a_wrong_address_is_an_error(cluster):
    assert "Cannot reach" in status(f"127.0.0.1:{free_port()}").stderr
    assert status(f"{cluster.url}/elsewhere").exit_code == 1
    assert status("http://127.0.0.1:port").exit_code == 2
