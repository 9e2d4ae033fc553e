"""Command lines and files in the shapes that vLLM's and FastDeploy's users have."""

import json
import shlex

import pytest

from cleave.migration.flags import FOREIGN
from cleave.settings import Settings
from tests.cli.test_options import parse


@pytest.fixture
def serve(caplog):
    """The settings that a line sets, and the flags that are said to have no effect."""

    def run(line):
        settings = parse(*shlex.split(line))
        assert isinstance(settings, Settings), settings
        idle = {message.split()[0] for message in caplog.messages if "has no effect: " in message}
        return settings.model_dump(exclude_unset=True, exclude={"model"}), idle

    return run


@pytest.mark.parametrize(
    ("line", "settings", "idle"),
    [
        (
            "a/b -tp 2 --max-model-len 32k --dtype half --trust-remote-code --enable-auto-tool-choice --seed 0",
            {"tensor_parallel_size": 2, "max_model_len": 32_000, "seed": 0},
            "--dtype --trust-remote-code --enable-auto-tool-choice",
        ),
        (
            "--enforce-eager a/b --max_model_len=32K --max-num-batched-tokens 2.5k --no-enable-log-requests -O3",
            {"max_model_len": 32_768, "max_num_batched_tokens": 2500},
            "--enforce-eager --enable-log-requests --optimization-level",
        ),
        (
            "a/b --tensor-parallel 8 --gpu-memory-util 0.5 -dp 2 -ep --max-model-len -1 --device cuda -q None",
            {"tensor_parallel_size": 8, "gpu_memory_utilization": 0.5, "decode": 2, "enable_expert_parallel": True}
            | {"device": "gpu", "max_num_seqs": 256, "max_num_batched_tokens": 4096}
            | {"local_prefill_tokens": 128, "step_timeout": 300},
            "",
        ),
        (
            "a/b --speculative-config.method ngram --speculative-config.num_speculative_tokens=3 -cc.mode=0 "
            "--cudagraph-capture-sizes 1 2 4 --kv-offloading-size 1.5 --tokenizer a/b --kv-cache-dtype auto",
            {"speculative_tokens": 3, "kv_host_bytes": 3 << 29},
            "--compilation-config --cudagraph-capture-sizes --tokenizer --kv-cache-dtype",
        ),
        (
            "--model a/b --port 8180 --metrics-port 8181 --engine-worker-queue-port 8182 --cache-queue-port 8183,8184 "
            "--load_choices default_v1 --quantization wint4 --enable-mm --max-waiting-time -1 --use-warmup 1 "
            """--graph-optimization-config '{"use_cudagraph": true}' --enable-prefix-caching False""",
            {"port": 8180, "metrics_port": 8181, "quantization": "wint4", "enable_prefix_caching": False},
            "--engine-worker-queue-port --cache-queue-port --load-choices --enable-mm --use-warmup "
            "--graph-optimization-config",
        ),
        (
            "a/b --device-memory-utilization 0.5 --spec-method ngram --spec-tokens 2 --offload-params x y -n 1 -r 0 "
            """--reasoning-config '{"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}'""",
            {"gpu_memory_utilization": 0.5, "speculative_tokens": 2},
            "--spec-method --offload-params --nnodes --node-rank --reasoning-config",
        ),
    ],
    ids=range(6),
)
def test_each_flag_works_or_is_said_to_have_no_effect(serve, line, settings, idle):
    assert serve(line) == (settings, set(idle.split()))


def test_rope_flags_add_to_the_overrides(serve):
    settings, _ = serve("""a/b --rope-scaling '{"rope_type": "yarn"}' --hf-overrides '{"a": 1}' --rope-theta 1e6""")
    assert json.loads(settings["hf_overrides"]) == {"rope_scaling": {"rope_type": "yarn"}, "rope_theta": 1e6, "a": 1}


def test_a_plus_adds_to_a_list(serve):
    settings, _ = serve("a/b --hf-overrides.a.b+ x --hf-overrides.a.b+=y,z --hf-overrides.c 1")
    assert json.loads(settings["hf_overrides"]) == {"a": {"b": ["x", "y", "z"]}, "c": 1}


def test_a_file_has_objects_as_yaml_or_as_json(serve, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "enable_mm: True\nmax_model_len: 32k\nquantization: None\nenable_early_stop: False\n"
        "mm-processor-kwargs: '{\"video_fps\": 1 }'\nlimit_mm_per_prompt:\n  image: 100\n  video: {count: 2}\n"
        "graph_optimization_config:\n  graph_opt_level: 1\n"
    )
    settings, idle = serve(f"a/b --config {tmp_path}/c.yaml")
    assert idle == {"`enable_mm`", "`enable_early_stop`", "`graph_optimization_config`"}
    assert json.loads(settings.pop("mm_processor_kwargs")) == {"fps": 1}
    assert json.loads(settings.pop("limit_mm_per_prompt")) == {"image": 100, "video": 2}
    assert settings == {"max_model_len": 32_000, "max_media_items": 102}


def test_all_that_cannot_be_honoured_is_refused_in_one_message():
    line = (
        "a/b -q awq --enforce-eager --kv-cache-dtype fp8 --tokenizer c/d --load-format dummy --ssl-cert-reqs 2 "
        """--mm-processor-kwargs '{"num_crops": 4}' --port high --max-modle-len 5 --enable-early-stop"""
    )
    head, *lines = parse(*shlex.split(line)).splitlines()
    assert head == "Error: 9 settings cannot be used:"
    named = [line.split()[0].rstrip(":") for line in lines]
    flags = [word for word in line.replace("-q", "--quantization").split() if word.startswith("--")]
    assert sorted(named) == sorted(flag for flag in flags if flag != "--enforce-eager")
    assert "num_crops: not supported" in str(lines) and "Did you mean max_model_len?" in str(lines)


@pytest.mark.parametrize("value", ["", "1", "x", "-1", "{", "[1]", '{"a": [1]}', "nan", "1e999", "9" * 5000])
def test_no_value_of_any_flag_is_a_crash(value):
    for names in (FOREIGN, Settings.model_fields):
        outcome = parse(*(f"--{name}={value}" for name in names if name != "model"))
        assert isinstance(outcome, Settings) or outcome.startswith("Error: ")


def test_no_foreign_flag_hides_behind_a_setting():
    assert not FOREIGN.keys() & Settings.model_fields.keys()
