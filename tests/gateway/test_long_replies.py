"""A prompt's report is made once and reaches every choice, and long replies are bounded and written in pieces."""

import json

import grpc
import pytest

from cleave.errors import Overloaded
from cleave.gateway.http.holding import Holding
from cleave.protocol.completions.body import CompletionBody
from cleave.protocol.completions.reply import text_completion
from cleave.protocol.replies.pieces import pieces
from cleave.protocol.replies.reports import in_portions
from cleave.protocol.replies.whole import WholeReply
from cleave.v1.inference_pb2 import LENGTH, Delta, GenerateResponse, Logprob, PromptReport, Request
from cleave.v1.inference_pb2_grpc import InferenceStub
from tests.gateway.wire import FRANCE, FRANCE_IDS, PARIS_IDS, PARIS_LOGPROBS, event_data, refusal

PROMPTS = [FRANCE_IDS + PARIS_IDS, FRANCE_IDS + PARIS_IDS[:2]]
ENTRY = Logprob(token="a", token_bytes=b"a", logprob=-1, top=[Logprob(token_id=i, token=str(i)) for i in range(20)])


async def from_the_cluster(*responses):
    for response in responses:
        yield response


@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_has_its_prompts_report(cluster, stream):
    body = {"prompt": PROMPTS, "n": 3, "max_tokens": 1, "echo": True, "logprobs": 20, "prompt_logprobs": 20}
    reply = cluster.http.post("/v1/completions", json=body | {"return_token_ids": True, "stream": stream})
    chunks = event_data(reply.content)[:-1] if stream else [reply.json()]
    choices = {choice["index"]: choice for chunk in chunks for choice in chunk["choices"] if choice["text"]}
    assert sorted(choices) == list(range(6))
    for index, choice in choices.items():
        prompt = PROMPTS[index // 3]
        expected = pytest.approx(PARIS_LOGPROBS[: len(prompt) - 5], abs=0.05)
        assert choice["prompt_token_ids"] == prompt and choice["text"].startswith(FRANCE)
        assert choice["logprobs"]["token_logprobs"][5:-1] == expected
        ranked = zip(choice["prompt_logprobs"][5:], prompt[5:], strict=True)
        assert [entry[str(token)]["logprob"] for entry, token in ranked] == expected


def test_a_long_report_reaches_every_choice_before_its_tokens(cluster):
    body = {"prompt": FRANCE_IDS * 60, "n": 2, "max_tokens": 3, "ignore_eos": True, "echo": True, "logprobs": 1}
    reply = cluster.http.post("/v1/completions", json=body).json()
    assert reply["usage"]["completion_tokens"] == 6
    for choice in reply["choices"]:
        tokens = choice["logprobs"]["tokens"]
        assert ("".join(tokens[:300]), len(tokens)) == (FRANCE * 60, 303)


def test_every_grpc_choice_has_its_prompts_report(cluster):
    request = Request(
        prompts=[{"tokens": {"ids": prompt}} for prompt in PROMPTS],
        sampling={"n": 3, "max_tokens": 1},
        reporting={"prompt_logprobs": 1},
    )
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        deltas = [delta for response in InferenceStub(channel).Generate(request) for delta in response.deltas]
    reported = {delta.index: [entry.token_id for entry in delta.prompt.logprobs] for delta in deltas}
    assert reported == {index: PROMPTS[index // 3] for index in range(6)}


async def test_repeated_reports_come_in_messages_of_their_own_though_choice_0_is_last():
    report = PromptReport(logprobs=[ENTRY] * 1000, cached_tokens=1)
    others = GenerateResponse(deltas=[Delta(index=index, prompt={"cached_tokens": 2}) for index in range(1, 8)])
    deltas = [others.deltas.pop(), Delta(prompt=report)]
    last = GenerateResponse(deltas=deltas, usage={"prompt_tokens": 1}, system_fingerprint="f")
    request = Request(sampling={"n": 8}, reporting={"prompt_logprobs": 20})
    sent = [each async for each in in_portions(request, from_the_cluster(others, last), repeat_reports=True)]
    assert [[(d.index, len(d.prompt.logprobs), d.prompt.cached_tokens) for d in each.deltas] for each in sent] == [
        [(index, 1000, 2 if index else 1)] for index in range(8)
    ]
    assert [(each.system_fingerprint, each.HasField("usage")) for each in sent] == [("f", False)] * 7 + [("f", True)]
    assert sent[-1].usage.prompt_tokens == 1


def test_a_long_reply_is_written_in_small_pieces():
    whole, report = WholeReply(), PromptReport(text="a" * 1000, logprobs=[ENTRY] * 1000)
    whole.add(GenerateResponse(deltas=[Delta(prompt=report), Delta(index=1, prompt={})]))
    for _ in range(500):
        whole.add(GenerateResponse(deltas=[Delta(index=index, text="a", logprobs=[ENTRY]) for index in (0, 1)]))
    whole.add(GenerateResponse(deltas=[Delta(index=index, finish_reason=LENGTH) for index in (0, 1)]))
    body = CompletionBody(prompt="a", n=2, echo=True, logprobs=20, prompt_logprobs=20)
    written = list(pieces(text_completion(body, "id", whole)))
    assert max(map(len, written)) < 1 << 15
    for choice in json.loads(b"".join(written))["choices"]:
        assert (choice["logprobs"]["text_offset"], len(choice["prompt_logprobs"])) == (list(range(1500)), 1000)


def test_a_reply_that_is_sure_to_have_too_many_logprobs_is_refused_at_once(cluster):
    body = {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 4000, "ignore_eos": True}
    error = refusal(cluster.http.post("/v1/completions", json=body))
    assert error["param"] == "logprobs" and "8388608" in error["message"] and "`stream`" in error["message"]


async def test_replies_share_a_budget_that_only_large_ones_are_refused_for():
    holding = Holding(budget=200_000)

    def hold(tokens, caller="a"):
        response = GenerateResponse(deltas=[Delta(logprobs=[Logprob()] * tokens)])
        return holding.gathered(
            caller, Request(reporting={"logprobs": 19}), from_the_cluster(response), WholeReply().add
        )

    async with hold(10_000), hold(100):
        with pytest.raises(Overloaded, match="200000 logprobs"):
            async with hold(10_000):
                pass
    async with hold(3_000), hold(3_000), hold(3_000), hold(4_500, "b"):
        pass
    async with hold(5_000), hold(5_000):
        pass
