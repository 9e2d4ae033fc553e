"""Prepares the prompts of one call. Neighbours with the same options share them, as a request's prompts do."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, fields

from cleave.offline.params import SamplingParams
from cleave.preprocessor.core import Preprocessor
from cleave.preprocessor.preparation import PreparedJobs
from cleave.protocol.limits import check_request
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

    def job(self) -> Job:
        return self.preparation.job(self.index)


class TaskBatch:
    def __init__(self, preprocessor: Preprocessor) -> None:
        self.tasks: list[Task] = []
        self._preprocessor = preprocessor
        self._last: tuple[SamplingParams, Request] | None = None

    def add(self, request: Request, *, pooling: bool = False) -> None:
        """Takes a request of one prompt."""
        check_request(request)
        call = PrepareRequest(request_id=uuid.uuid4().hex, request=request, pooling=pooling)
        self.tasks.append(Task(self._preprocessor.prepare(call), 0))
        self._last = None

    def add_sampled(self, request_with: Callable[[SamplingParams], Request], params: SamplingParams) -> None:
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
