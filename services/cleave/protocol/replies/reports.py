"""A prompt's report (its ids, text and logprobs) comes from the cluster once, with choice 0. The APIs repeat it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing

from cleave.v1.inference_pb2 import Delta, GenerateResponse, Request

Responses = AsyncGenerator[GenerateResponse, None]

# A response is cut at about this size, which takes a few milliseconds to render.
_PORTION_BYTES = 1 << 16
_LONG_REPORT = 256  # tokens


class Reports:
    """Keeps each report until its prompt's last choice has begun: serialized, in a fraction of the memory."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._kept: dict[int, tuple[bytes, int]] = {}  # by prompt, with the choices that have yet to begin

    def keep(self, first: Delta) -> None:
        """Takes the first delta of a choice 0."""
        if self._n > 1:
            self._kept[first.index // self._n] = first.prompt.SerializeToString(), self._n - 1

    def take(self, index: int) -> bytes:
        """Once for each of the other choices."""
        report, left = self._kept.pop(prompt := index // self._n)
        if left > 1:
            self._kept[prompt] = report, left - 1
        return report

    def repeat(self, first: Delta) -> None:
        """Keeps the report in a choice's first delta, or puts it there."""
        if first.index % self._n:
            cached_tokens = first.prompt.cached_tokens
            first.prompt.MergeFromString(self.take(first.index))
            first.prompt.cached_tokens = cached_tokens
        else:
            self.keep(first)


def in_portions(request: Request, responses: Responses, *, repeat_reports: bool = False) -> Responses:
    """Gives no choice before its prompt's report, and cuts large responses up, with other work in between."""
    reporting = request.reporting
    reported = reporting.echo or reporting.return_token_ids or reporting.HasField("prompt_logprobs")
    if not (reported or reporting.HasField("logprobs")):
        return responses
    return _in_portions(responses, max(request.sampling.n, 1) if reported else 1, repeat_reports)


async def _in_portions(responses: Responses, n: int, repeat_reports: bool) -> Responses:
    order, reports = ReportsFirst(n), Reports(n)
    async with aclosing(responses):
        async for response in responses:
            if n == 1 and len(response.deltas) == 1:
                yield response
                continue
            usage = response.usage if response.HasField("usage") else None
            portions = _cut(response, order.admit(list(response.deltas)), reports if repeat_reports else None)
            portion = next(portions, None) or _envelope(response)
            for following in portions:
                await asyncio.sleep(0)
                yield portion
                await asyncio.sleep(0)
                portion = following
            if usage is not None:
                portion.usage.CopyFrom(usage)
            if portion.deltas or usage is not None:
                yield portion


def _cut(response: GenerateResponse, deltas: Iterable[Delta], reports: Reports | None) -> Iterator[GenerateResponse]:
    """Takes `response` apart: its longest report stays in it, and so need not be copied."""
    lengths = [len(delta.prompt.logprobs) for delta in response.deltas]
    staying = None
    if max(lengths, default=0) > _LONG_REPORT:
        place = lengths.index(max(lengths))
        staying = response.deltas[place]
        del response.deltas[place + 1 :], response.deltas[:place]
        response.ClearField("usage")
    portion, size = _envelope(response), 0
    for delta in deltas:
        if delta is staying:
            if portion.deltas:
                yield portion
            portion = response
        else:
            portion.deltas.append(delta)
        added = portion.deltas[-1]
        if reports is not None and added.HasField("prompt"):
            reports.repeat(added)
        # Measuring a long report would serialize it.
        size += _PORTION_BYTES if len(added.prompt.logprobs) > _LONG_REPORT else added.ByteSize()
        if size >= _PORTION_BYTES:
            yield portion
            portion, size = _envelope(response), 0
    if portion.deltas:
        yield portion


class ReportsFirst:
    """Holds a prompt's other choices back until choice 0 has come with the report."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._reported: set[int] = set()
        self._early: defaultdict[int, list[bytes]] = defaultdict(list)  # by prompt

    def admit(self, deltas: Iterable[Delta]) -> Iterator[Delta]:
        for delta in deltas:
            prompt, choice = divmod(delta.index, self._n)
            if prompt in self._reported:
                yield delta
            elif choice:
                self._early[prompt].append(delta.SerializeToString())
            else:
                self._reported.add(prompt)
                yield delta
                yield from map(Delta.FromString, self._early.pop(prompt, ()))


def _envelope(response: GenerateResponse) -> GenerateResponse:
    return GenerateResponse(id=response.id, model=response.model, system_fingerprint=response.system_fingerprint)
