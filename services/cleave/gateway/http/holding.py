"""Bounds the logprobs that the gateway holds for replies that are not streamed, for each and for all together."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

from cleave.errors import InvalidRequest, Overloaded
from cleave.protocol.limits import WHOLE_LOGPROBS
from cleave.protocol.replies.reports import Responses
from cleave.v1.inference_pb2 import GenerateResponse, Request

# A logprob is held in about 30 bytes.
_ALL_LOGPROBS = 10 << 20
# A reply of no more than this is never refused for what the others hold.
_FEW_LOGPROBS = 1 << 16


class Holding:
    def __init__(self, budget: int = _ALL_LOGPROBS) -> None:
        self._budget = budget
        self._held: defaultdict[str, dict[object, int]] = defaultdict(dict)  # by caller and reply
        self._total = 0

    @asynccontextmanager
    async def gathered(
        self, caller: str, request: Request, responses: Responses, add: Callable[[GenerateResponse], object]
    ) -> AsyncIterator[None]:
        """Adds all the responses up, and counts their logprobs as held until the block is left."""
        reporting, generated = request.reporting, 0
        try:
            async with aclosing(responses):
                if reporting.HasField("logprobs"):
                    _check(_fewest_tokens(request) * (reporting.logprobs + 1))
                scored = reporting.HasField("logprobs") or reporting.HasField("prompt_logprobs")
                async for response in responses:
                    if scored:
                        deltas = response.deltas
                        new = sum(len(delta.logprobs) for delta in deltas) * (reporting.logprobs + 1)
                        _check(generated := generated + new)
                        new += sum(len(delta.prompt.logprobs) for delta in deltas) * (reporting.prompt_logprobs + 1)
                        self._hold(self._held[caller], responses, new)
                    add(response)
            yield
        finally:
            self._total -= self._held[caller].pop(responses, 0)

    def _hold(self, own: dict[object, int], reply: object, count: int) -> None:
        """Past the budget, a reply that has more than an even part of its caller's share cannot grow beside others."""
        self._total += count
        held = own[reply] = own.get(reply, 0) + count
        share = max(self._budget // sum(map(bool, self._held.values())) // len(own), _FEW_LOGPROBS)
        if self._total > self._budget and held > share and self._total - held > _FEW_LOGPROBS:
            raise Overloaded(
                f"The server is over its limit of {self._budget} logprobs held for replies that are not streamed. "
                "Set `stream`, or try again shortly."
            )


def _fewest_tokens(request: Request) -> int:
    sampling = request.sampling
    endless = sampling.ignore_eos and not (sampling.stop or sampling.stop_token_ids or request.format.ByteSize())
    each = max(sampling.min_tokens, sampling.max_tokens if endless else 0)
    return len(request.prompts) * max(sampling.n, 1) * each


def _check(generated: int) -> None:
    if generated > WHOLE_LOGPROBS:
        raise InvalidRequest(
            f"`logprobs` is over the limit of {WHOLE_LOGPROBS} logprobs in a reply that is not streamed. "
            "Set `stream`, or ask for fewer choices, tokens or alternatives.",
            param="logprobs",
        )
