"""What a request's prompts have in common is made once, its output is bounded, and it waits in a lane of its own."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from cleave.preprocessor.grammar import GrammarBuilder
from cleave.preprocessor.lanes import Lanes, request_lane
from cleave.v1.preprocessor_pb2 import PrepareRequest
from tests.preprocessor.asking import chat, request, tool, user, whole_jobs

OPTIONS = {
    "sampling": {"bad_words": [f"word{i}" for i in range(200)], "stop": ["x" * 4096], "min_tokens": 2},
    "format": {"regex": "a" * 2000},
    "cache_salt": "s" * 1000,
}


def test_options_are_sent_once_and_the_grammar_is_built_once(smol2, monkeypatch):
    builds, build = [], GrammarBuilder.build
    monkeypatch.setattr(GrammarBuilder, "build", lambda *arguments: builds.append(1) or build(*arguments))
    call = PrepareRequest(request_id="r1", request=request(*["Hello " * 20] * 300, **OPTIONS))
    prepared = smol2.preprocessor.prepare(call).to_message()
    assert len(builds) == 1 and max(own.ByteSize() for own in prepared.jobs) < 128
    alone = smol2.job("Hello " * 20, **OPTIONS)
    alone.prompt_index = 299
    assert whole_jobs(prepared)[-1] == alone and alone.sampling.min_tokens == 2


def test_each_chat_keeps_the_grammar_of_its_own_tools(smol2):
    first, second = (chat(user("Hi"), tools=[tool(name, {}, strict=True)]) for name in ("north", "south"))
    for prompts in [first, second, first], [first, chat(user("Hi")), first]:
        assert [job.grammar for job in smol2.jobs(*prompts)] == [smol2.job(prompt).grammar for prompt in prompts]


def test_a_vector_per_token_is_bounded_by_its_values(smol2):
    prompts = [[7] * 8000] * 4  # of 576 dimensions
    assert "16777216 values" in smol2.refusal(*prompts, pool=True, pooling={"method": "ALL"}).message
    assert smol2.jobs(*prompts, pool=True, pooling={"method": "ALL", "dimensions": 512})
    assert smol2.jobs(*prompts, pool=True, pooling={"method": "MEAN"})


def test_prompt_logprobs_are_bounded_above_an_evaluations_batch(smol2):
    prompts = [[7] * 8000] * 50
    assert "8388608 logprobs" in smol2.refusal(*prompts, reporting={"prompt_logprobs": 20}).message
    assert smol2.jobs(*prompts, reporting={"prompt_logprobs": 10})


def test_one_prompts_logprobs_are_bounded(tiny):
    model = tiny(max_position_embeddings=65536)
    assert "1048576 logprobs" in model.refusal([7] * 50_000, reporting={"prompt_logprobs": 20}).message


async def test_a_flood_of_slow_requests_holds_up_no_other_caller_and_no_other_sort_though_its_callers_leave():
    slow, small, release, started = request("a", format={"regex": "a"}), request("a"), threading.Event(), []

    def block():
        started.append(1)
        release.wait()

    with ThreadPoolExecutor(3) as threads:
        lanes = Lanes(threads)
        try:
            for _ in range(40):
                flood = asyncio.create_task(lanes.run(request_lane("a", slow), block))
                await asyncio.sleep(0)
                flood.cancel()
            async with asyncio.timeout(30):
                for lane in request_lane("b", slow), request_lane("a", small):
                    assert await lanes.run(lane, lambda: "done") == "done"
        finally:
            release.set()
    assert len(started) == 2
