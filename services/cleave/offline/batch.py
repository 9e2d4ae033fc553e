"""Prepares the prompts of one call. Neighbours with the same options share them, as a request's prompts do."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from random import Random

from cleave.errors import CleaveError
from cleave.offline.adapters import OfflineAdapters
from cleave.offline.params import SamplingParams
from cleave.preprocessor.core import Preprocessor
from cleave.preprocessor.preparation import PreparedJobs
from cleave.protocol.limits import check_request
from cleave.v1.cluster_pb2 import Adapter
from cleave.v1.inference_pb2 import Request
from cleave.v1.job_pb2 import Job
from cleave.v1.preprocessor_pb2 import PrepareRequest

_OPTIONS = [field.name for field in fields(SamplingParams) if field.name != "seed"]


@dataclass(frozen=True)
class Task:
    """One prompt that has been checked. Its whole job is made only when it starts."""

    preparation: PreparedJobs
    index: int

    @property
    def n(self) -> int:
        return self.preparation.shared.sampling.n

    @property
    def priority(self) -> int:
        return self.preparation.shared.priority

    @property
    def token_ids(self) -> list[int]:
        return list(self.preparation.own[self.index].token_ids)

    def job(self) -> Job:
        return self.preparation.job(self.index)


class TaskBatch:
    def __init__(
        self,
        preprocessor: Preprocessor,
        seeds: Random | None,
        adapters: OfflineAdapters,
        asked: Sequence[Adapter | None],
    ) -> None:
        """`asked` has each prompt's own adapter, if the call gave any."""
        self.tasks: list[Task] = []
        self._adapters, self._asked = adapters, asked
        self._preprocessor = preprocessor
        self._seeds = seeds
        self._last: tuple[SamplingParams, Request] | None = None

    def add(self, request: Request, *, pooling: bool = False) -> None:
        check_request(request)
        adapter = (self._asked[len(self.tasks)] if self._asked else None) or self._adapters.of_model(request.model)
        call = PrepareRequest(request_id=uuid.uuid4().hex, request=request, pooling=pooling, adapter=adapter)
        preparation = self._preprocessor.prepare(call)
        self.tasks += [Task(preparation, index) for index in range(len(preparation.own))]
        self._last = None

    def add_pooled(self, requests: Iterable[Request], count: int) -> None:
        with self.checking(count):
            for request in requests:
                self.add(request, pooling=True)

    @contextmanager
    def checking(self, count: int) -> Iterator[None]:
        """Of a call's `count` prompts, an error names the one that was being added."""
        try:
            yield
        except CleaveError as error:
            raise about_prompt(error, len(self.tasks), count) from None

    def add_sampled(self, request_with: Callable[[SamplingParams], Request], params: SamplingParams) -> None:
        if self._seeds and params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(62))
        if self._asked and self._asked[len(self.tasks)] is not self._asked[len(self.tasks) - 1]:
            self._last = None
        if self._last is None or any(getattr(params, name) is not getattr(self._last[0], name) for name in _OPTIONS):
            self.add(request := request_with(params))
            self._last = params, request
            return
        bare = request_with(SamplingParams(seed=params.seed))
        check_request(bare)
        preparation = self.tasks[-1].preparation
        own = self._preprocessor.add_prompt(preparation, self._last[1], bare.prompts[0])
        own.request_id, own.sampling.seed = uuid.uuid4().hex, bare.sampling.seed
        self.tasks.append(Task(preparation, len(preparation.own) - 1))


def about_prompt(error: CleaveError, index: int, count: int) -> CleaveError:
    named = type(error)(f"The prompt at index {index}: " * (count > 1) + error.message, param=error.param)
    named.index = index
    return named
