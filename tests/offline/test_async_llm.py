"""`cleave.AsyncLLM`: concurrent streams, and what happens to one that is left."""

import asyncio
from contextlib import aclosing
from typing import ClassVar

import pytest

from cleave import AsyncLLM, CleaveError, InvalidRequest, LogitsProcessor, SamplingParams
from tests.checkpoints import tiny_checkpoint

ENDLESS = 30_000


class Watch(LogitsProcessor):
    """Writes down whose token the engine made, in order."""

    order: ClassVar[list[str]] = []

    def apply(self, logits):
        self.order.append(self.args["name"])


def params(name, max_tokens, **fields):
    fields = {"temperature": 0, "ignore_eos": True} | fields
    return SamplingParams(max_tokens=max_tokens, logits_processors_args={"name": name}, **fields)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"), max_position_embeddings=32768)


@pytest.fixture
async def llm(folder):
    Watch.order.clear()
    settings = {"max_num_seqs": 4, "kv_cache_memory_bytes": "64MiB", "logits_processors": [f"{__name__}:Watch"]}
    async with AsyncLLM(folder, **settings) as running:
        yield running


async def ids(stream):
    return [token async for result in stream for token in result.outputs[0].token_ids]


async def test_a_stream_gives_the_prompt_once_and_finishes_with_its_last_choice(llm):
    results = [result async for result in llm.generate([7, 8], params("a", 3, n=2, temperature=1))]

    assert [result.prompt_token_ids for result in results] == [[7, 8]] + [[]] * 5
    assert [result.finished for result in results] == [False] * 5 + [True]
    for index in range(2):
        outputs = [result.outputs[0] for result in results if result.outputs[0].index == index]
        assert [output.finish_reason for output in outputs] == [None, None, "length"]


async def test_work_joins_a_running_stream_and_changes_nothing(llm):
    alone = await ids(llm.generate("Hello", params("alone", 5)))
    async with aclosing(llm.generate("Go on", params("long", ENDLESS))) as long:
        await anext(long)
        together, (embedded,) = await asyncio.gather(ids(llm.generate("Hello", params("short", 5))), llm.embed("Hi"))

    assert (together, len(embedded.embedding)) == (alone, 64)
    assert "long" in Watch.order[Watch.order.index("short") :]


@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_leaving_a_stream_stops_its_work(llm, how):
    stream = llm.generate("Hello", params("left", ENDLESS))
    await anext(stream)
    if how == "close":
        await stream.aclose()
    else:
        reader = asyncio.create_task(ids(stream))
        await asyncio.sleep(0)
        reader.cancel()
        await asyncio.wait([reader])

    await ids(llm.generate("Hello", params("next", 5)))

    assert Watch.order[Watch.order.index("next") :] == ["next"] * 5


async def test_one_streams_failure_leaves_the_others_alone(llm):
    failed, refused, served = await asyncio.gather(
        ids(llm.generate("Hello", SamplingParams(max_tokens=5))),
        ids(llm.chat([], params("b", 5))),
        ids(llm.generate("Hello", params("c", 5))),
        return_exceptions=True,
    )
    assert ("Watch failed" in str(failed), type(refused), len(served)) == (True, InvalidRequest, 5)


async def test_closing_the_model_ends_its_streams_with_an_error(llm):
    stream = llm.generate("Hello", params("a", ENDLESS))
    await anext(stream)
    await llm.close()
    with pytest.raises(CleaveError, match="closed before"):
        await ids(stream)


async def test_the_first_output_of_several_choices_alone_has_the_prompts_report(llm):
    results = [each async for each in llm.generate([7] * 600, params("a", 3, n=3, prompt_logprobs=20))]
    assert [len(result.prompt_logprobs) for result in results] == [600] + [0] * (len(results) - 1)
    assert sum(len(result.outputs[0].token_ids) for result in results) == 9 and results[-1].finished
