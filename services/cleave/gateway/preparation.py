"""A request's jobs, and the lease on their pixels."""

from collections.abc import Sequence
from random import Random
from typing import Any, Self

import grpc

from cleave.cluster.adapters import NamedAdapter
from cleave.cluster.roster import Roster
from cleave.cluster.ticket import Missing, Workers
from cleave.errors import InvalidRequest
from cleave.rpc.channels import Channels
from cleave.rpc.status import from_rpc, lost
from cleave.v1.cluster_pb2 import Adapter, Member
from cleave.v1.job_pb2 import Job
from cleave.v1.preprocessor_pb2 import Prepared, PrepareRequest
from cleave.v1.preprocessor_pb2_grpc import PreprocessorStub


class Preparation:
    """A resumed reply keeps its jobs. Their pixels are made again when the preprocessor that held them is gone."""

    def __init__(self, request: PrepareRequest, roster: Roster, channels: Channels, seeds: Random) -> None:
        self.jobs: Sequence[Job] = []  # only what is each prompt's own
        self._base = ""  # the name of the model that made them
        self._named: NamedAdapter | None = None  # kept to the end, also if it is unloaded or replaced meanwhile
        self.has_media = False
        self._shared = Job()
        self.preparer = Member()
        self._request = request
        self._seeded = request.request.sampling.HasField("seed")
        if not self._seeded:
            request.request.sampling.seed = seeds.getrandbits(62)
        self._roster = roster
        self._channels = channels
        self._call: grpc.aio.UnaryStreamCall[Any, Prepared] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()

    @property
    def model(self) -> str:
        return self._named.name if self._named else self._base

    @property
    def adapter(self) -> bytes:
        return self._shared.adapter.digest

    @property
    def priority(self) -> int:
        return self._request.request.priority

    @property
    def tokens(self) -> int:
        return sum(len(job.token_ids) for job in self.jobs)

    @property
    def workers(self) -> Workers:
        return "prefill" if self._request.pooling else "both" if self.has_media else "decode"

    @property
    def n(self) -> int:
        return self._shared.sampling.n

    def job(self, prompt: int) -> Job:
        """A copy of all the request's options, which may be megabytes."""
        job = Job(caller=self._request.caller)
        job.MergeFrom(self._shared)
        job.MergeFrom(self.jobs[prompt])
        if not self._seeded:
            job.sampling.seed += prompt  # or a prompt given twice would get one sample twice
        return job

    async def ensure(self, *, begun: bool = False) -> None:
        """Makes the jobs, and sees that a live preprocessor holds their pixels.

        Until the reply has begun, the jobs of a revision that has been replaced are made anew.
        """
        asked = self._request.request.model
        named = self._named = self._named if self._base else self._roster.adapter(asked)
        name = self._base if begun else self._roster.resolve(named.base if named else asked)
        if name != self._base or (not begun and self._roster.superseded(self.preparer, name, self.workers)):
            preparer = self._roster.preprocessor(name, self.workers)
            self._request.adapter.CopyFrom(named.adapter if named else preparer.adapters.get(name, Adapter()))
            prepared = await self._prepare(preparer)
            self.jobs, self._shared, self.preparer, self._base = prepared.jobs, prepared.shared, preparer, name
            self.has_media = any(job.media for job in self.jobs)
            if not self.has_media:
                self._hang_up()
        elif self.has_media and not self._pixels_held():
            if not (members := self._roster.usable("preprocessor", self.preparer.model_key)):
                raise Missing("preprocessor")
            again = await self._prepare(members[0])
            for job, twin in zip(self.jobs, again.jobs, strict=True):
                if [media.digest for media in job.media] != [media.digest for media in twin.media]:
                    raise InvalidRequest("An image's URL gave other content when it was read again.", param="messages")
                job.media_source.CopyFrom(twin.media_source)

    def _pixels_held(self) -> bool:
        holder = next(job.media_source.id for job in self.jobs if job.media)
        return self._call is not None and not self._call.done() and holder not in self._roster.failures.suspects()

    async def _prepare(self, member: Member) -> Prepared:
        self._hang_up()
        self._call = PreprocessorStub(await self._channels.connected(member.peer)).Prepare(self._request)
        try:
            prepared = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise from_rpc(error, member.peer) from error
        if not isinstance(prepared, Prepared):
            raise lost(member.peer)
        return prepared

    def _hang_up(self) -> None:
        if self._call is not None:
            self._call.cancel()
            self._call = None
