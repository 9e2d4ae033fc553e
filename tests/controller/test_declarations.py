"""The chart and the command line follow the settings' declarations."""

import yaml
from click.testing import CliRunner

from cleave.cli.main import main
from cleave.controller.settings import ControllerSettings
from helm.schema import CHART, files


def test_the_charts_schema_is_current():
    for path, text in files().items():
        assert path.read_text() == text, "Run `make settings-doc`."


def test_the_charts_targets_are_the_controllers_defaults():
    given = yaml.safe_load((CHART / "values.yaml").read_text())["controller"]["settings"]
    assert given == {flag: ControllerSettings.model_fields[flag.replace("-", "_")].default for flag in given}


def test_a_bad_target_is_refused_by_name():
    result = CliRunner().invoke(main, ["controller"], env={"CLEAVE_TARGET_KV_USE": "70"})
    assert result.exit_code == 1
    assert "--target-kv-use (CLEAVE_TARGET_KV_USE)" in result.output
