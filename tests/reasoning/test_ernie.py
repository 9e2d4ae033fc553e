"""FastDeploy's command line and request for ERNIE's thinking model, on a tiny checkpoint laid out like it."""

import asyncio
import json
import re
import shlex
from functools import partial
from pathlib import Path

import pytest
import sentencepiece

from cleave import LLM, AsyncLLM
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import Cluster, free_port
from tests.reasoning import apis
from tests.reasoning.cases import THINKING_TEMPLATE, check_cases
from tests.tokenizers import write_sentencepiece_model

MODEL = "PaddlePaddle/ERNIE-4.5-21B-A3B-Thinking"
MANUAL = (Path(__file__).parents[2] / "docs" / "reasoning.md").read_text(encoding="utf-8")
COMMAND = re.search(rf"cleave serve --model {MODEL} (.*?)```", MANUAL, re.DOTALL)[1].replace("\\\n", "")
REQUEST = re.search(r'```json\n(\{"messages".*?)```', MANUAL, re.DOTALL)[1]
HELLO = {"messages": [{"role": "user", "content": "你好"}], "temperature": 0}
END = 4


class Pieces:
    """SentencePiece's own view of the checkpoint."""

    def __init__(self, folder):
        self._model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
        self.added = json.loads((folder / "added_tokens.json").read_text())
        self.decode = self._model.decode

    def encode(self, text):
        return [self.added[text]] if text in self.added else self._model.encode(text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(
        "ernie4_5_moe",
        tmp_path_factory.mktemp("ernie") / MODEL,
        paddle=True,
        tokenizer=write_sentencepiece_model,
        chat_template=THINKING_TEMPLATE,
        max_position_embeddings=131072,
    )


@pytest.fixture(scope="module")
def ernie(folder):
    flags = shlex.split(COMMAND.replace("8582", str(free_port())))
    with Cluster(*flags, "--grpc-port", 0, model=MODEL, cwd=folder.parents[1]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def pieces(folder):
    return Pieces(folder)


@pytest.fixture(scope="module")
def plain(pieces):
    """Random weights write markers and end tokens as readily as any other."""
    return HELLO | {"logit_bias": dict.fromkeys([END, *pieces.added.values()], -100)}


def test_the_documented_command_and_request_work_as_typed(ernie, pieces):
    response = ernie.http.post("/v1/chat/completions", content=REQUEST, headers={"Content-Type": "application/json"})

    reply = response.raise_for_status().json()
    (choice,) = reply["choices"]
    sentence = pieces.encode("思考已结束，开始回复")
    free = max(10 - len(sentence), 0)
    forced = slice(free, free + len(sentence) + 1)
    ids, logprobs = choice["message"]["completion_token_ids"], choice["logprobs"]["content"]
    assert ids[forced] == [*sentence, pieces.added["</think>"]]
    assert choice["message"]["reasoning_content"].endswith("思考已结束，开始回复")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == free + len(sentence)
    assert (len(ids), len(logprobs), choice["finish_reason"]) == (20, 20, "length")
    assert "".join(entry["token"] for entry in logprobs[forced]) == "思考已结束，开始回复</think>"
    assert {(entry["logprob"], entry["top_logprobs"][0]["logprob"]) for entry in logprobs[forced]} == {(0, 0)}
    assert all(entry["logprob"] < 0 for entry in logprobs[: forced.start] + logprobs[forced.stop :])
    assert re.search(r"--kv-cache-ratio.*no effect", ernie.log, re.IGNORECASE)


def test_every_case_comes_out_the_same_through_every_api(ernie, folder, pieces, plain):
    first, *others = [check_cases(partial(api, ernie), pieces, plain) for api in apis.ONLINE]
    with LLM(folder, reasoning_parser="ernie-x1", max_model_len=256) as llm:
        others.append(check_cases(partial(apis.offline_whole, llm), pieces, plain))
    async_llm = AsyncLLM(folder, reasoning_parser="ernie-x1", max_model_len=256)
    others.append(check_cases(partial(apis.offline_streamed, async_llm), pieces, plain))
    asyncio.run(async_llm.close())

    assert others == [first] * 4


def test_once_the_budget_is_spent_an_answer_follows(ernie, pieces):
    opening, closing = pieces.added["<think>"], pieces.added["</think>"]
    body = HELLO | {"chat_template_kwargs": {"opens": False}, "logit_bias": {opening: 100}, "max_tokens": 7}

    (reply,) = apis.http_whole(ernie, [body | {"reasoning_max_tokens": 3}])

    assert (reply.ids[:5], reply.reasoning_tokens) == ([opening] * 4 + [closing], 3)
    assert reply.ids[5] not in (opening, closing)


def test_a_format_holds_what_stands_inside_the_response_markers(ernie, plain):
    body = plain | {"reasoning_max_tokens": 2, "max_tokens": 60, "structured_outputs": {"choice": ["是", "否"]}}
    (reply,) = apis.http_streamed(ernie, [body])
    assert reply.content in ("是", "否")
    assert (reply.reasoning_tokens, reply.finish_reason) == (2, "stop")
