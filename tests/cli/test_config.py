"""`--config`, and which flags are each model's."""

import pytest
from click.testing import CliRunner

from cleave.cli.options import SettingsCommand
from tests.cli.test_options import parse

TWO = """\
port: 9000
max-model-len: 4096
api_key: [a, b]
models:
  - model: org/chat
    served-model-name: chat
    decode: 2
  - model: org/embedder
    max_model_len: 256
"""


def models(*arguments, **variables):
    """Each model's settings, or the error that was printed."""
    seen = []
    result = CliRunner().invoke(SettingsCommand("x", None, "", seen.append, several=True), arguments, env=variables)
    return [entry.settings for entry in seen[0]] if seen else result.output


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / "c.yaml")

    return write


def test_an_entry_has_its_own_flags_and_the_rest(file):
    chat, embedder = models("--config", file(TWO))
    assert (chat.model_names, chat.max_model_len, chat.decode, chat.default_model) == (("chat",), 4096, 2, "chat")
    assert (embedder.model_names, embedder.max_model_len, embedder.decode) == (("org/embedder",), 256, 1)
    assert (chat.port, chat.api_key) == (9000, ("a", "b"))


def test_a_flag_wins_over_a_variable_and_that_over_the_file_but_not_over_an_entry(file):
    chat, embedder = models(
        "--max-model-len", "512", CLEAVE_CONFIG=file(TWO), CLEAVE_PORT="1", CLEAVE_MAX_MODEL_LEN="2"
    )
    assert (chat.port, chat.max_model_len, embedder.max_model_len) == (1, 512, 256)


def test_each_service_can_read_the_one_file(file):
    assert parse("--config", file(TWO), role="gateway").default_model == "chat"
    assert parse("--config", file(TWO), "--model", "chat", role="decode").member_key("k") == "k@chat"
    assert parse("org/embedder", "--config", file(TWO), role="prefill").max_model_len == 256
    assert "one --model: chat, org/embedder" in parse("--config", file(TWO), role="decode")


def test_what_describes_one_model_goes_to_the_first():
    first, second = models("--model", "a", "--model", "b", "--served-model-name", "x", "--revision", "r", "--prefill=0")
    assert [(each.model_names, each.revision, each.prefill) for each in (first, second)] == [
        (("x",), "r", 0),
        (("b",), None, 0),
    ]
    assert len(models("a", "--model", "a", "--served-model-name", "x")) == 1


def test_a_flag_that_is_repeated_after_each_model_is_its_own():
    line = "--model a --served-model-name x y --decode 2 --port 1 --model b --served-model-name z --decode 3 --port 2"
    assert [(each.model_names, each.decode, each.port) for each in models(*line.split())] == [
        (("x", "y"), 2, 2),
        (("z",), 3, 2),
    ]
    assert "after its own --model" in models("--model", "a", "--model", "b", "--served-model-name", "x", "y")
    assert "Two models are called b" in models("--model", "a", "--model", "b", "--served-model-name", "b")


@pytest.mark.parametrize(
    "saved",
    [
        TWO.encode("utf-8-sig"),
        TWO.encode("utf-16"),
        TWO.replace("\n", "\r\n"),
        f"---\n# Ours\n\n{TWO}\nport: 9000\nrevision:\n",
        TWO.replace("port", "--Port"),
        "models:\n- &a {model: org/chat, served-model-name: chat, decode: 2, max-model-len: 4096}\n"
        "- {<<: *a, model: org/embedder, served-model-name: null, decode: ~, max-model-len: 256}\n"
        "port: '9000'\napi-key:\n- a\n- b",
    ],
)
def test_a_file_means_the_same_however_it_is_saved(file, saved):
    assert [each.model_dump() for each in models("--config", file(saved))] == [
        each.model_dump() for each in models("--config", file(TWO))
    ]


def test_a_value_is_what_it_would_be_as_a_flag(file):
    text = "model: no\nrevision: 1.10\napi-key: 0123\nenable-prefix-caching: no\nshare-prefix-cache: On\nblock-size: 32"
    settings = parse("--config", file(text))
    assert (settings.model, settings.revision, settings.api_key, settings.block_size) == ("no", "1.10", ("0123",), 32)
    assert (settings.enable_prefix_caching, settings.share_prefix_cache) == (False, True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("max-num-seqs: 1\nmax_num_seqs: 2", "line 2: `max_num_seqs` is given twice, also on line 1"),
        ("models:\n\t- model: a", "line 2: YAML allows no tab"),
        ("port:8000", "line 1: expected lines of `flag: value`"),
        ("host: 'a\nport: 1", "not valid YAML: while scanning a quoted scalar on line 1"),
        ("\nprot: 1", "line 2): there is no such setting. Did you mean port?"),
        ("port: high", "line 1): Input should be a valid integer"),
        ("models:\n- model: a\n  port: 1", "line 3) is the whole cluster's"),
        ("models:\n- decode: 1", "line 2: each entry of `models` needs one `model`"),
        ("models: a", "`models` must be a list"),
        ("model: a\nmodels: [b]", "`model` cannot stand beside `models`"),
        ("a: &a [*a]", "32 levels"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("model: café".encode("cp1252"), "is not UTF-8"),
        ("hf-overrides: {a: !!python/name:os.system ''}", "could not determine a constructor"),
    ],
    ids=range(14),
)
def test_a_fault_is_one_line_that_names_its_place(file, content, words):
    (line,) = models("--config", file(content)).splitlines()
    assert words in line and "c.yaml" in line
