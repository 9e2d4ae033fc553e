"""Tells the model's own token ids from OpenAI's, which LangChain's OpenAIEmbeddings sends by default.

Nothing else in its request sets it apart, and a short list of OpenAI's ids is as good a text in any other vocabulary.
So ids in the form that it uses, a list of lists, are embedded only when something shows that they are this model's.
"""

import asyncio
import time
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import blake2b

from redis.exceptions import RedisError

from cleave.cluster.connection import TIMEOUT, connect
from cleave.cluster.store import key_prefix
from cleave.errors import InvalidRequest
from cleave.gateway.call import Call
from cleave.gateway.dispatch import Dispatcher
from cleave.settings import Settings
from cleave.v1.inference_pb2 import Prompt, Request

# For each caller.
_MOST_REMEMBERED = 1 << 16
_REMEMBERED_SECONDS = 24 * 3600


class OwnIds:
    """Digests of what /tokenize gave each caller are in Redis, where every gateway finds them."""

    def __init__(self, settings: Settings, dispatcher: Dispatcher) -> None:
        self._redis = connect(settings.redis_url, settings.redis_password)
        self._prefix = f"{key_prefix(settings)}tokenized:"
        self._dispatcher = dispatcher

    async def remember(self, token_ids: Iterable[int], call: Call) -> None:
        key = self._prefix + call.caller.name
        orders = self._redis.pipeline(transaction=False)
        orders.zadd(key, {_digest(token_ids): time.time()})
        orders.zremrangebyrank(key, 0, -_MOST_REMEMBERED - 1)
        orders.expire(key, _REMEMBERED_SECONDS)
        with suppress(RedisError, OSError):  # tokenizing needs no Redis
            async with asyncio.timeout(TIMEOUT):
                await orders.execute()

    async def check(self, request: Request, call: Call) -> None:
        inputs = [prompt.tokens.ids for prompt in request.prompts]
        if not (await self._remembered(inputs, call) or await self._framed(inputs, request.model, call)):
            raise InvalidRequest(
                "`input` has lists of token ids that may be another tokenizer's. LangChain's OpenAIEmbeddings sends "
                "OpenAI's: give it check_embedding_ctx_length=False. If the ids are this model's, say so by sending "
                "`add_special_tokens`: false with them.",
                param="input",
            )

    async def _remembered(self, inputs: Sequence[Sequence[int]], call: Call) -> bool:
        digests = await asyncio.to_thread(lambda: [_digest(token_ids) for token_ids in inputs])
        with suppress(RedisError, OSError):
            async with asyncio.timeout(TIMEOUT):
                return None not in await self._redis.zmscore(self._prefix + call.caller.name, digests)
        return False

    async def _framed(self, inputs: Sequence[Sequence[int]], model: str, call: Call) -> bool:
        """Whether each stands between the two special tokens that the model puts around a text, such as CLS and SEP."""
        empty = Request(model=model, prompts=[Prompt(text="")])
        frame = (await self._dispatcher.tokenize(empty, Call(call.id, call.caller))).prompts[0].ids
        return len(frame) > 1 and all(len(ids) > 1 and (ids[0], ids[-1]) == (frame[0], frame[-1]) for ids in inputs)


def _digest(token_ids: Iterable[int]) -> str:
    return blake2b(array("i", token_ids), digest_size=12).hexdigest()
