"""`cleave.LLM`: equal to the cluster, and clear about what it refuses."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from cleave import LLM, CleaveError, InvalidRequest, SamplingParams, StartupError
from cleave.preprocessor import options
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import SMOL

QUESTION = [{"role": "user", "content": "Name three colours."}]
SHORT = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOL) as running:
        yield running


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    with LLM(tiny_folder, max_num_seqs=3, max_model_len=256) as running:
        yield running


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0, "stop": [","]},
        {"temperature": 1.0, "seed": 5, "n": 2, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.2},
        {"temperature": 0.8, "seed": 1, "structured_outputs": {"regex": "[a-z]{3,8}( [a-z]{3,8}){2}"}},
    ],
)
def test_a_chat_equals_the_clusters_token_for_token(llm, cluster, fields):
    extra = fields | {"return_token_ids": True, "max_tokens": 10, "logprobs": True, "top_logprobs": 2}
    online = cluster.client.chat.completions.create(model=SMOL, messages=QUESTION, extra_body=extra)

    (result,) = llm.chat(QUESTION, SamplingParams(**fields, max_tokens=10, logprobs=2))

    assert result.prompt_token_ids == online.choices[0].message.prompt_token_ids
    for output, choice in zip(result.outputs, online.choices, strict=True):
        assert output.token_ids == choice.message.completion_token_ids
        assert (output.text, output.finish_reason) == (choice.message.content, choice.finish_reason)
        assert [[top.logprob for top in entry.top] for entry in output.logprobs] == [
            pytest.approx([top.logprob for top in entry.top_logprobs], abs=1e-6) for entry in choice.logprobs.content
        ]


def test_completions_and_prompt_logprobs_equal_the_clusters(llm, cluster):
    prompts = ["The capital of France is", "One, two,"]
    online = cluster.client.completions.create(
        model=SMOL, prompt=prompts, max_tokens=4, temperature=0, echo=True, logprobs=0
    )

    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0))

    for result, choice in zip(results, online.choices, strict=True):
        assert result.prompt + result.outputs[0].text == choice.text
        scored = [entry.logprob for entry in result.prompt_logprobs + result.outputs[0].logprobs]
        assert scored == pytest.approx(choice.logprobs.token_logprobs, abs=1e-6)


def test_embeddings_equal_the_clusters(llm, cluster):
    texts = ["A cat.", "Two dogs ran."]
    online = cluster.client.embeddings.create(model=SMOL, input=texts)
    assert [result.embedding for result in llm.embed(texts)] == [item.embedding for item in online.data]


def test_a_tool_call_comes_back_whole(llm):
    parameters = {"type": "object", "properties": {"hue": {"enum": ["red"]}}, "required": ["hue"]}
    tools = [
        {"type": "function", "function": {"name": "paint", "parameters": parameters | {"additionalProperties": False}}}
    ]

    (result,) = llm.chat(
        QUESTION, SamplingParams(temperature=0), tools=tools, tool_choice="required", parallel_tool_calls=False
    )

    (call,) = result.outputs[0].tool_calls
    assert (call.name, json.loads(call.arguments), result.outputs[0].finish_reason) == (
        "paint",
        {"hue": "red"},
        "tool_calls",
    )


def test_more_prompts_than_slots_come_back_in_order_with_their_own_params(tiny):
    prompts = [[10 + place] * (place + 1) for place in range(8)]
    params = [SamplingParams(temperature=0, max_tokens=8 - place, ignore_eos=True) for place in range(8)]

    results = tiny.generate(prompts, params)

    assert [result.prompt_token_ids for result in results] == prompts
    assert [len(result.outputs[0].token_ids) for result in results] == [8, 7, 6, 5, 4, 3, 2, 1]
    assert results[5].outputs == tiny.generate(np.array(prompts[5]), params[5])[0].outputs


def test_equal_prompts_without_a_seed_get_their_own_samples(tiny):
    first, second = tiny.generate(["Hello"] * 2, SamplingParams(temperature=2, max_tokens=16, ignore_eos=True))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids


def test_no_prompts_give_no_results(tiny):
    assert tiny.generate([]) == tiny.chat([]) == tiny.embed([]) == []


def test_scoring_a_prompt_generates_nothing(tiny):
    (result,) = tiny.generate([7, 8, 9], SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert ([entry.token_id for entry in result.prompt_logprobs], result.outputs[0].token_ids) == ([7, 8, 9], [])


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ("", SHORT, "empty"),
        ([[]], SHORT, "at least one token"),
        ([512], SHORT, "vocabulary"),
        ([None], SHORT, "prompt"),
        (None, SHORT, "prompt"),
        (b"Hi", SHORT, "prompt"),
        ({"prompt": "Hi"}, SHORT, "prompt"),
        ("Hi", SamplingParams(temperature=float("nan")), "temperature"),
        ("Hi", SamplingParams(top_k=1.5), "top_k"),
        ("Hi", SamplingParams(max_tokens=1000), "maximum context length"),
        (["a", "b"], [SHORT], "2 prompts but 1"),
        ("Hi", {"temperature": 0}, "SamplingParams"),
    ],
)
def test_bad_input_is_refused_by_name(tiny, prompts, params, message):
    with pytest.raises(InvalidRequest, match=message):
        tiny.generate(prompts, params)


def test_a_bad_prompt_in_a_batch_is_pointed_out(tiny):
    with pytest.raises(InvalidRequest, match="at index 1"):
        tiny.chat([QUESTION, [{"content": "no role"}]], SHORT)


def test_a_request_that_fails_midway_leaves_the_model_usable(tiny):
    trapped = SamplingParams(structured_outputs={"regex": "7"}, bad_words=["7"])
    with pytest.raises(InvalidRequest, match="bad_words"):
        tiny.generate(["a", "b"], [SamplingParams(ignore_eos=True), trapped])
    assert len(tiny.generate("a", SHORT)[0].outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"port": 1}, "`port` is a setting of a cluster"),
        ({"max_num_seq": 1}, "`max_num_seq`: there is no such setting"),
        ({"block_size": 7}, "`block_size`"),
        ({"logits_processors": ["nowhere:Nothing"]}, "nowhere:Nothing"),
    ],
)
def test_a_bad_setting_is_named(tiny_folder, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(tiny_folder, **settings)


def test_an_embedder_embeds_until_it_is_closed_and_never_generates(tmp_path):
    with LLM(tiny_checkpoint("bert", tmp_path), max_num_seqs=2) as embedder:
        results = embedder.embed(["a", "b", "a"], dimensions=8, normalize=True)
        with pytest.raises(InvalidRequest, match="only makes embeddings"):
            embedder.generate("a")

    assert results[0] == results[2] != results[1]
    assert (len(results[0].embedding), np.linalg.norm(results[0].embedding)) == (8, pytest.approx(1))
    embedder.close()
    with pytest.raises(CleaveError, match="closed"):
        embedder.embed("a")


def test_the_progress_bar_counts_prompts_and_tokens_on_a_terminal(tiny, capsys, monkeypatch):
    tiny.generate(["a", "b"], SHORT)
    monkeypatch.setenv("FORCE_COLOR", "1")
    tiny.generate(["a", "b"], SHORT, progress=False)
    assert capsys.readouterr().err == ""

    tiny.generate(["a", "b"], SHORT)
    shown = capsys.readouterr().err
    assert "2/2" in shown
    assert "6 tokens" in shown


def test_models_are_built_in_threads_that_end_and_paddle_stays_eager(tiny_folder):
    code = """
import sys
from dataclasses import replace
from concurrent.futures import ThreadPoolExecutor
from cleave import LLM, SamplingParams

def reply(_):
    with LLM(sys.argv[1]) as llm:
        return llm.generate("a", SamplingParams(temperature=0, max_tokens=3))[0].outputs[0].token_ids

with ThreadPoolExecutor(2) as pool:
    replies = list(pool.map(reply, range(2)))
import paddle
assert paddle.in_dynamic_mode() and replies == [reply(0)] * 2
"""
    subprocess.run([sys.executable, "-c", code, tiny_folder], timeout=300, check=True)


def test_flags_without_effect_are_reported(tiny_folder, caplog):
    LLM(tiny_folder, device="cpu", gpu_memory_utilization=0.5).close()
    assert "`gpu_memory_utilization` is accepted but has no effect on a CPU" in caplog.text


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys; from cleave import SamplingParams; print({'paddle', 'numba', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_prompts_that_share_their_options_give_what_each_gives_alone(tiny, monkeypatch):
    shared = SamplingParams(n=2, max_tokens=5, temperature=1, bad_words=["a"], prompt_logprobs=1, logprobs=1)
    prompts = [[7, 8, 9 + place] for place in range(12)]  # more than start at once
    params = [replace(shared, seed=place) for place in range(12)]
    alone = [tiny.generate(prompt, each)[0] for prompt, each in zip(prompts, params, strict=True)]
    tokenized, banned_runs = [], options.banned_runs
    monkeypatch.setattr(options, "banned_runs", lambda *arguments: tokenized.append(1) or banned_runs(*arguments))
    assert tiny.generate(prompts, params) == alone and len(tokenized) == 1
    unseeded = tiny.generate([prompts[0]] * 4, shared)
    assert len({tuple(result.outputs[0].token_ids) for result in unseeded}) > 1
