"""Flags and variables."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from cleave.cli.options import SettingsCommand
from cleave.cli.reference import reference


def parse(*arguments, role=None, **variables):
    """The settings, or the error that was printed."""
    seen = []
    result = CliRunner().invoke(SettingsCommand("x", role, "", seen.append), arguments, env=variables)
    return seen[0] if seen else result.output


def test_a_flag_wins_over_its_variable_and_a_variable_over_the_default():
    settings = parse("--port", "1", CLEAVE_PORT="2", CLEAVE_MAX_NUM_SEQS="3\r\n", CLEAVE_BLOCK_SIZE="32")
    assert (settings.port, settings.max_num_seqs, settings.block_size, settings.host) == (1, 3, 32, "127.0.0.1")


def test_switches_lists_and_sizes_come_from_variables():
    settings = parse(CLEAVE_ENABLE_PREFIX_CACHING="False", CLEAVE_API_KEY="a, b", CLEAVE_KV_CACHE_MEMORY_BYTES="2GiB")
    assert (settings.enable_prefix_caching, settings.api_key) == (False, ("a", "b"))
    assert settings.kv_cache_memory_bytes == 2**31


def test_vllms_spellings_are_taken():
    settings = parse(*["org/name", "--served-model-name", "a", "b", "--max_model_len=99", "--no-enable-prefix-caching"])
    assert (settings.model, settings.served_model_name, settings.max_model_len) == ("org/name", ("a", "b"), 99)
    assert not settings.enable_prefix_caching
    assert parse("--quantization", "WINT8").quantization == "wint8"


def test_a_list_may_be_json_and_origins_are_spelled_as_browsers_spell_them():
    text = '["HTTPS://App.example:443/", "http://localhost:3000"]'
    repeated = parse("--allowed-origins", "https://app.example", "--allowed-origins", "http://localhost:3000")
    for settings in parse("--allowed-origins", text), parse(CLEAVE_ALLOWED_ORIGINS=text), repeated:
        assert settings.allowed_origins == ("https://app.example", "http://localhost:3000")
    assert parse(CLEAVE_ALLOWED_HOSTS="[::1], LLM.example:8000").allowed_hosts == ("[::1]", "llm.example")
    for flag, nonsense in ("origins", '["*"'), ("origins", "app.example"), ("hosts", "http://llm.example"):
        (line,) = parse(f"--allowed-{flag}", nonsense).splitlines()
        assert f"--allowed-{flag}" in line


def test_gpus_are_listed_with_commas_or_spaces():
    assert parse("--gpu-ids", "2,0", "3").gpu_ids == parse(CLEAVE_GPU_IDS="2, 0,3").gpu_ids == (2, 0, 3)
    for nonsense in ("first", "", ",", "0-3"):
        assert "--gpu-ids" in parse("--gpu-ids", nonsense)


@pytest.mark.parametrize(
    ("flag", "value"), [("--port", "70000"), ("--block-size", "7"), ("--grace-period", "nan"), ("--decode", "many")]
)
def test_a_bad_value_is_one_line_that_names_the_flag(flag, value):
    (line,) = parse(flag, value).splitlines()
    assert flag in line


def test_a_service_refuses_a_flag_that_it_would_ignore():
    assert "No such option" in parse("--api-key", "k", role="decode")


def test_the_settings_page_is_current():
    assert (Path(__file__).parents[2] / "docs/settings.md").read_text() == reference() + "\n"
