"""Budgets on a real thinking model with its own chat template."""

import asyncio
import json
from functools import partial

import pytest

from cleave import LLM, AsyncLLM
from cleave.checkpoint.source import open_checkpoint
from cleave.settings import Settings
from tests.cluster.launch import Cluster
from tests.reasoning import apis
from tests.reasoning.cases import Vocabulary, check_cases

pytestmark = [pytest.mark.models, pytest.mark.timeout(3600)]

MODEL = "HuggingFaceTB/SmolLM3-3B"
SETTINGS = {"max_model_len": 512, "kv_cache_memory_bytes": "256MiB"}
# A system message of our own replaces the template's long one.
MESSAGES = [{"role": "system", "content": "Think first."}, {"role": "user", "content": "What is 17 times 23?"}]
OPENED = [*MESSAGES, {"role": "assistant", "content": "<think>\nOkay,"}]


def check_both_openers(ask, vocabulary):
    by_model = check_cases(ask, vocabulary, {"messages": MESSAGES}, opening=vocabulary.encode("<think>"))
    return by_model, check_cases(ask, vocabulary, {"messages": OPENED, "continue_final_message": True})


def test_every_case_comes_out_the_same_through_every_api():
    vocabulary = Vocabulary(open_checkpoint(Settings(model=MODEL), weights=False).folder)
    flags = [part for name, value in SETTINGS.items() for part in (f"--{name.replace('_', '-')}", value)]
    with Cluster(*flags, model=MODEL) as cluster:
        first, *others = [check_both_openers(partial(api, cluster), vocabulary) for api in apis.ONLINE]
        schema = {"type": "object", "properties": {"product": {"type": "integer"}}, "required": ["product"]}
        body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 40, "reasoning_max_tokens": 5}
        held, off = apis.http_whole(
            cluster,
            [
                body | {"structured_outputs": {"json": schema | {"additionalProperties": False}}},
                body | {"enable_thinking": False, "max_tokens": 8},
            ],
        )
    with LLM(MODEL, **SETTINGS) as llm:
        others.append(check_both_openers(partial(apis.offline_whole, llm), vocabulary))
    async_llm = AsyncLLM(MODEL, **SETTINGS)
    others.append(check_both_openers(partial(apis.offline_streamed, async_llm), vocabulary))
    asyncio.run(async_llm.close())

    assert others == [first] * 4
    assert (held.reasoning_tokens, type(json.loads(held.content)["product"])) == (5, int)
    assert (off.reasoning_tokens, bool(off.content)) == (0, True)
