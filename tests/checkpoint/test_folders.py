"""Opening a model from a folder: its config, defaults and key, and the faults that folders have."""

import json
import os
import shutil

import numpy as np
import pytest

from cleave.checkpoint.source import open_checkpoint
from cleave.errors import StartupError
from cleave.settings import Settings
from cleave.v1.inference_pb2 import Pooling
from tests import tokenizers
from tests.checkpoints import save_tensors, tiny_checkpoint, tiny_config

SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("original"), shards=2)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my model")


def opened(folder, weights=True, **settings):
    return open_checkpoint(Settings(model=str(folder), **settings), weights=weights)


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        opened(folder, **settings)
    assert "\n" not in caught.value.message
    return caught.value.message


def write(folder, name, value):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(value))
    return folder


def configured(folder, **fields):
    return write(folder, "config.json", tiny_config("llama", **fields))


def test_config_saved_on_windows_is_the_same_model(folder, original):
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode() + b"\r\n\r\n")
    assert (opened(folder).config, opened(folder).key) == (opened(original).config, opened(original).key)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"model_type": "llama",\n}', "line "),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"{}", "lacks the field model_type"),
    ],
    ids=range(6),
)
def test_unreadable_config_is_named(folder, content, message):
    (folder / "config.json").write_bytes(content)
    assert "config.json" in refusal(folder)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"architectures": ["LlamaForTokenClassification"]}, "'LlamaForTokenClassification' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized (awq)"),
        ({"quantization": {"bits": 4}}, "quantized"),
        ({"hidden_size": None}, "lacks the field hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers cannot be 0"),
        ({"hidden_act": "relu2"}, "hidden_act cannot be 'relu2'"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "cannot be 'dynamic'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn scaling needs a factor"),
        ({"rope_scaling": {"factor": 4}}, "a factor needs a rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor cannot be 0.5"),
        ({"eos_token_id": [4, 512]}, "eos_token_id 512 is outside"),
    ],
)
def test_unsupported_config_is_refused_with_the_cause(folder, fields, message):
    assert message in refusal(configured(folder, **fields))


YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 1e6, "rope_scaling": YARN | {"type": "yarn"}},
        {"rope_theta": 1e6, "rope_scaling": YARN | {"rope_type": "yarn"}},
        {"rope_theta": None, "rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 1e6}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": YARN | {"type": "yarn"}},
    ],
)
def test_every_spelling_of_yarn_stretches_the_context(folder, fields):
    checkpoint = opened(configured(folder, **fields))
    rope = checkpoint.config.rope
    assert (rope.rope_type, rope.rope_theta, rope.factor, checkpoint.max_model_len) == ("yarn", 1e6, 4, 4096)


def test_sliding_window_ends_the_context_only_when_it_is_used(folder):
    assert opened(configured(folder, sliding_window=512, use_sliding_window=False)).max_model_len == 2048
    assert opened(configured(folder, sliding_window=512, use_sliding_window=True)).max_model_len == 512


def test_text_model_is_found_nested_or_flat(folder):
    text = tiny_config("qwen2", head_dim=None, rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]})
    for raw in (text, {"text_config": text, "hidden_size": 8}):
        config = opened(write(folder, "config.json", raw | {"model_type": "qwen2_5_vl"})).config
        assert (config.vision, config.hidden_size, config.head_size) == (True, 64, 16)
        assert config.rope.mrope_section == (2, 3, 3)


def test_max_model_len_may_not_pass_the_context(folder):
    assert opened(folder, max_model_len=100).max_model_len == 100
    assert "--max-model-len 2049 is more than the model's context of 2048" in refusal(folder, max_model_len=2049)


def test_generation_config_gives_defaults_and_end_tokens(folder):
    assert (opened(folder).generation.temperature, opened(folder).generation.end_token_ids) == (None, (4,))
    write(folder, "generation_config.json", {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": [2, 3]})
    found = opened(folder).generation
    assert (found.temperature, found.top_k, found.top_p, found.end_token_ids) == (0.6, 20, None, (2, 3))
    assert "generation_config.json: top_p cannot be 95" in refusal(
        write(folder, "generation_config.json", {"top_p": 95})
    )


def test_file_named_in_other_letter_case_is_not_passed_over(folder):
    write(folder, "generation_config.JSON", {"temperature": 0.6})
    if (folder / "generation_config.json").exists():  # the file system ignores case
        assert opened(folder).generation.temperature == 0.6
    else:
        assert "generation_config.JSON must be named generation_config.json" in refusal(folder)


def embedder(folder, pooling, *modules):
    listed = [("Transformer", ""), ("Pooling", "1_Pooling"), *((name, f"2_{name}") for name in modules)]
    write(folder, "modules.json", [{"type": f"sentence_transformers.models.{n}", "path": path} for n, path in listed])
    return write(folder, "1_Pooling/config.json", pooling)


@pytest.mark.parametrize(
    ("fields", "method"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, Pooling.CLS),
        ({"pooling_mode_max_tokens": True}, Pooling.MAX),
        ({"pooling_mode_lasttoken": True}, Pooling.LAST),
        ({"pooling_mode": "mean"}, Pooling.MEAN),
    ],
)
def test_pooling_follows_the_model(folder, fields, method):
    assert opened(folder).pooling == Pooling(method=Pooling.LAST, normalize=True)
    assert opened(embedder(folder, fields)).pooling == Pooling(method=method, normalize=False)
    assert opened(embedder(folder, fields, "Normalize")).pooling == Pooling(method=method, normalize=True)


def test_embedder_defaults_to_the_length_it_was_trained_on(folder):
    write(embedder(folder, {"pooling_mode": "cls"}), "tokenizer_config.json", {"model_max_length": 300})
    assert opened(folder).max_model_len == 300
    write(folder, "sentence_bert_config.json", {"max_seq_length": 128, "do_lower_case": True})
    assert (opened(folder).max_model_len, opened(folder).lowercase) == (128, True)
    assert opened(folder, max_model_len=512).max_model_len == 512


def test_pooling_that_would_give_other_vectors_is_refused(folder):
    assert "'Dense' is not supported" in refusal(embedder(folder, {"pooling_mode": "cls"}, "Dense"))
    assert "weightedmean" in refusal(embedder(folder, {"pooling_mode": "weightedmean"}))
    assert "['cls', 'mean']" in refusal(embedder(folder, {"pooling_mode": ["cls", "mean"]}))


def test_what_is_not_a_model_folder_is_explained(folder):
    assert "--model" in refusal("")
    assert "does not exist" in refusal(folder / "nothing")
    assert "is a file" in refusal(folder / SHARD)
    assert "has no config.json" in refusal(folder.parent)
    assert "--revision is for hub models" in refusal(folder, revision="v2")


def test_missing_weights_are_named(folder):
    (folder / SHARD).unlink()
    assert f"shard '{SHARD}'" in refusal(folder)
    (folder / "model.safetensors.index.json").unlink()
    assert "model.safetensors.index.json is missing" in refusal(folder)
    (folder / "model-00001-of-00002.safetensors").rename(folder / "pytorch_model.bin")
    assert "Only safetensors" in refusal(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncated_shard_is_named(folder, kept):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:kept])
    assert f"{SHARD} is truncated" in refusal(folder)


def test_clone_without_git_lfs_is_explained(folder):
    (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert "git lfs pull" in refusal(folder)


def test_key_is_equal_for_copies_and_without_weights(folder, original):
    os.utime(folder / SHARD, (1, 1))
    assert opened(folder).key == opened(original).key == opened(folder, weights=False).key


def test_key_ignores_files_that_are_not_read(folder, original):
    for name in ("merges.txt", "vocab.json", "vocab.txt", "tokenizer.model"):
        (folder / name).write_text("unused")
    assert opened(folder).key == opened(original).key


def test_key_changes_with_the_config_and_the_tokenizer(folder):
    keys = {opened(folder).key, opened(configured(folder, rope_theta=1e6)).key}
    tokenizers.write_byte_level(folder, added=["<new>"])
    keys.add(opened(folder).key)
    (folder / "generation_config.json").write_text('{"temperature": 0.123}')
    assert len(keys | {opened(folder).key}) == 4


@pytest.mark.parametrize("megabytes", [1, 40])
def test_key_changes_with_one_byte_of_weights_though_size_and_time_are_kept(folder, tmp_path, megabytes):
    save_tensors({"table": np.zeros(megabytes << 19, np.float16)}, folder)
    file, cache = folder / "model.safetensors", tmp_path / "cache"
    before, stat = opened(folder, cache_dir=cache).key, file.stat()
    assert opened(folder, cache_dir=cache).key == before
    with file.open("r+b") as weights:
        weights.seek(777_777)
        weights.write(b"\x01")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert opened(folder, cache_dir=cache).key != before
