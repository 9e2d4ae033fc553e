"""Adapters' files as users have them: what is found, what is refused by name, and what changes on disk."""

import json
import shutil
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from cleave import LLM, InvalidRequest, LoRARequest, SamplingParams, StartupError
from cleave.adapters.files import read_adapter
from cleave.adapters.named import check_adapter_names, named_adapters, with_adapter_beside, with_adapters
from cleave.adapters.store import fetch_adapter, open_adapter
from cleave.errors import AdapterLost
from cleave.settings import Settings
from tests.adapters.folders import CONFIG, PREFIX, WEIGHTS, cases, factors, write_adapter, write_base

GREEDY = SamplingParams(temperature=0, max_tokens=12)
REPLY = cases()["default"]["replies"][1]
QUERY = f"{PREFIX}model.layers.0.self_attn.q_proj"
ONES = partial(np.ones, dtype=np.float32)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base("default", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def llm(base, cache_dir):
    with LLM(base, cache_dir=cache_dir, threads=1, max_loras=1) as llm:
        yield llm


def tokens(llm, folder=None):
    return (
        llm.generate(REPLY["prompt"], GREEDY, lora_request=folder and LoRARequest("a", 1, folder))[0]
        .outputs[0]
        .token_ids
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"lora_bias": True},
        {"bias": "lora_only"},
        {"trainable_token_indices": [0]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [5]},
        {"init_lora_weights": "pissa_niter_4"},
        {"use_qalora": True},
        {"a_key_of_a_later_release": {"size": 1}},
        {"peft_type": "IA3"},
        {"target_modules": ["q_proj"]},
        {"layers_to_transform": 0},
        {"rank_pattern": {"(": 8}},
        {"lora_alpha": "much"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_key_that_cannot_be_applied_is_named(tmp_path, fields):
    with pytest.raises(StartupError, match=next(iter(fields))):
        read_adapter(write_adapter("default", tmp_path, **fields))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{QUERY}.lora_magnitude_vector": ONES(128)}, "lora_magnitude_vector"),
        ({f"{QUERY}.lora_B.bias": ONES(128)}, "lora_B.bias"),
        ({f"{PREFIX}model.embed_tokens.lora_embedding_A": ONES((8, 512))}, "an update of an embedding"),
        ({f"{QUERY}.lora_B.weight": None}, "lacks model.layers.0.self_attn.q_proj.lora_B"),
        ({f"{QUERY}.lora_A.weight": ONES((4, 64))}, "the rank 8"),
        ({f"{QUERY}.lora_A.weight": ONES((8, 64)) * np.nan}, "not finite"),
        ({f"{QUERY}.lora_A.weight": ONES((8, 65))}, r"\[128, 65\], but this model's is \[128, 64\]"),
        (factors("model.layers.2.self_attn.q_proj", 128, 8, 64, 1), "layers.2.self_attn.q_proj, which is not a linear"),
        (factors("model.layers.0.mlp.experts.3.q_proj", 128, 8, 64, 1), "experts.3.q_proj, which is not a linear"),
        ({f"{PREFIX}lm_head.weight": ONES((512, 64))}, "a whole tensor lm_head.weight"),
        ({f"{PREFIX}model.embed_tokens.weight": ONES((514, 64))}, "a whole tensor model.embed_tokens.weight"),
    ],
)
def test_a_tensor_that_would_go_unused_is_named(llm, tmp_path, tensors, message):
    with pytest.raises(InvalidRequest, match=message):
        tokens(llm, write_adapter("default", tmp_path, tensors=tensors))


def test_a_folder_that_is_no_whole_adapter_says_what_it_lacks(llm, tmp_path):
    def refused(message, folder=tmp_path):
        with pytest.raises(InvalidRequest, match=message):
            tokens(llm, folder)

    refused("is not a folder", tmp_path / "nowhere")
    refused("has no adapter_config.json")
    whole = (write_adapter("default", tmp_path) / WEIGHTS).read_bytes()
    (tmp_path / WEIGHTS).write_bytes(whole[:-9])
    refused("truncated")
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    refused("adapter_model.bin is a pickle")


def test_files_saved_in_other_ways_are_the_same_adapter(tmp_path):
    digest = read_adapter(write_adapter("default", tmp_path)).digest
    fields = json.loads((tmp_path / CONFIG).read_text())
    oldest = {"r": 8, "lora_alpha": 8.0, "a_later_key_that_is_off": None, "peft_type": "lora"}
    for text in ("\ufeff" + json.dumps(fields, indent=2).replace("\n", "\r\n") + "\r\n\r\n", json.dumps(oldest)):
        (tmp_path / CONFIG).write_bytes(text.encode())
        assert read_adapter(tmp_path).digest == digest


def test_bfloat16_tensors_count_as_their_values(llm, tmp_path):
    saved = load_file(write_adapter("default", tmp_path) / WEIGHTS)  # whose numbers all fit in bfloat16
    halves = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in saved.items()}
    assert tokens(llm, write_adapter("default", tmp_path, tensors=halves)) == REPLY["tokens"] != tokens(llm)


def test_a_version_outlasts_its_folder_and_no_other_takes_its_place(tmp_path):
    settings, folder = Settings(cache_dir=tmp_path / "cache"), write_adapter("default", tmp_path / "lora")
    adapter, _ = open_adapter(settings, str(folder))
    (copy,) = (tmp_path / "cache" / "adapters").glob(f"*/{WEIGHTS}")
    good = copy.read_bytes()
    copy.write_bytes(good[:-4] + bytes(4))
    assert fetch_adapter(settings, adapter).digest == adapter.digest and copy.read_bytes() == good
    write_adapter("default", folder, seed="retrained")
    assert fetch_adapter(settings, adapter).digest == adapter.digest
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(AdapterLost, match="are not those that were loaded"):
        fetch_adapter(settings, adapter)


def test_an_adapter_that_is_lost_fails_alone(llm, tmp_path, cache_dir):
    lost, other = (write_adapter("default", tmp_path / seed, seed=seed) for seed in ("lost", "other"))
    tokens(llm, lost), tokens(llm, other)  # which takes the one slot
    shutil.rmtree(lost), shutil.rmtree(cache_dir / "adapters")
    with pytest.raises(AdapterLost, match="have changed or gone"):
        tokens(llm, lost)
    assert tokens(llm, write_adapter("default", tmp_path / "next")) == REPLY["tokens"]


def test_a_model_that_is_an_adapter_finds_its_base_and_keeps_its_chat_template(base, tmp_path, cache_dir):
    (write_adapter("default", tmp_path, base) / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with LLM(tmp_path, cache_dir=cache_dir) as llm:
        assert tokens(llm) == REPLY["tokens"]
        (asked,), (plain,) = llm.chat([{"role": "user", "content": "Hello"}], GREEDY), llm.generate("Hello", GREEDY)
        assert asked.prompt_token_ids == plain.prompt_token_ids


def test_an_adapter_beside_its_base_weights_is_applied_unless_it_has_a_name_of_its_own(tmp_path, cache_dir):
    write_adapter("default", write_base("default", tmp_path), base_model_name_or_path="/where/it/was/trained")
    with LLM(tmp_path, cache_dir=cache_dir) as llm:
        assert tokens(llm) == REPLY["tokens"]
    settings = Settings(model=str(tmp_path), cache_dir=cache_dir)
    assert with_adapters(with_adapters(settings)) == with_adapters(settings)
    assert list(named_adapters(with_adapters(settings.changed(lora_modules=[f"ft={tmp_path}"])))) == ["ft"]
    (tmp_path / CONFIG).unlink()
    with pytest.raises(StartupError, match=r"beside the weights.*has no adapter_config"):
        with_adapters(settings)


@pytest.mark.parametrize(
    ("base", "message"), [("", "names no base model"), ("/gone", "/gone: there is no such folder")]
)
def test_an_adapter_whose_base_cannot_be_found_says_how_to_give_it(tmp_path, cache_dir, base, message):
    with pytest.raises(StartupError, match=f"{message}.*--lora-modules"):
        LLM(write_adapter("default", tmp_path, base_model_name_or_path=base), cache_dir=cache_dir)


def test_a_new_version_of_a_model_takes_the_adapter_that_is_then_beside_it(tmp_path, cache_dir):
    folder, apart = write_base("default", tmp_path / "model"), write_adapter("rslora", tmp_path / "apart")
    settings = with_adapters(Settings(model=str(folder), lora_modules=[f"apart={apart}"], cache_dir=cache_dir))
    kept = named_adapters(settings)["apart"]
    shutil.rmtree(apart)
    for seed in ("first", "second"):
        digest = read_adapter(write_adapter("default", folder, seed=seed)).digest
        adapters = named_adapters(settings := with_adapter_beside(settings))
        assert (adapters[str(folder)].digest, adapters["apart"]) == (digest, kept)
    (folder / CONFIG).unlink(), (folder / WEIGHTS).unlink()
    assert named_adapters(with_adapter_beside(settings)) == {"apart": kept}


def test_an_embedder_s_adapter_is_refused_if_its_base_pools_in_another_way(tmp_path, cache_dir):
    folder = write_adapter("bert", tmp_path / "lora", write_base("bert", tmp_path / "base"))
    settings, modules = Settings(model=str(folder), cache_dir=cache_dir), ("Transformer", "Pooling", "Normalize")
    (folder / "modules.json").write_text(json.dumps([{"type": name, "path": name} for name in modules]))
    (folder / "Pooling").mkdir()
    (folder / "Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    assert with_adapters(settings).model == str(tmp_path / "base")
    (folder / "Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    with pytest.raises(StartupError, match="the pooling in its modules"):
        with_adapters(settings)


@pytest.mark.parametrize("other", [{"model": "ft"}, {"model": "b", "lora_modules": ["ft=/other"]}])
def test_a_name_that_two_models_would_share_is_refused(other):
    first = Settings(model="a", lora_modules=["ft=/one"])
    check_adapter_names([first, Settings(model="b", lora_modules=["more=/one"])])
    with pytest.raises(StartupError, match="ft is also the name"):
        check_adapter_names([first, Settings(**other)])


def test_lora_modules_take_vllm_s_forms_and_refuse_others(base, tmp_path, cache_dir):
    folder = str(write_adapter("default", tmp_path / "rank=8"))

    def named(*modules):
        return named_adapters(Settings(model="base", lora_modules=modules, cache_dir=cache_dir))

    as_object = {"name": "a", "path": folder, "base_model_name": "base"}
    assert named(f"a={folder}") == named(json.dumps(as_object)) == named(as_object)
    for modules, message in (
        (["a"], "neither NAME=PATH nor a JSON object"),
        (["a="], "path"),
        ([f"a={folder}"] * 2, "two adapters have the name a"),
        ([f"base={folder}"], "a name of the model itself"),
        ([f"default={folder}"], "stands for the default model"),
    ):
        with pytest.raises(StartupError, match=message):
            named(*modules)
    with pytest.raises(StartupError, match="The adapter other: It updates"):
        LLM(base, cache_dir=cache_dir, lora_modules=[f"other={write_adapter('smollm2', tmp_path)}"])
