"""A request's jobs, and the lease on their pixels."""

import secrets
from typing import Any, Self

import grpc

from cleave.errors import InvalidRequest
from cleave.gateway.recovery import Missing
from cleave.rpc.channels import Channels
from cleave.rpc.status import from_rpc, lost
from cleave.scheduler.roster import Roster
from cleave.scheduler.ticket import Need, Workers
from cleave.v1.cluster_pb2 import Member
from cleave.v1.job_pb2 import Job
from cleave.v1.preprocessor_pb2 import Prepared, PrepareRequest
from cleave.v1.preprocessor_pb2_grpc import PreprocessorStub


class Preparation:
    """A resumed reply keeps its jobs. Their pixels are made again when the preprocessor that held them is gone."""

    def __init__(self, request: PrepareRequest, roster: Roster, channels: Channels) -> None:
        self.jobs: list[Job] = []
        self._request = request
        self._seeded = request.request.sampling.HasField("seed")
        if not self._seeded:
            request.request.sampling.seed = secrets.randbits(62)
        self._roster = roster
        self._channels = channels
        self._call: grpc.aio.UnaryStreamCall[Any, Prepared] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()

    @property
    def has_media(self) -> bool:
        return any(job.media for job in self.jobs)

    @property
    def _workers(self) -> Workers:
        return "prefill" if self._request.pooling else "both" if self.has_media else "decode"

    def need(self, fingerprint: str = "") -> Need:
        tokens = sum(len(job.token_ids) for job in self.jobs)
        return Need(self._workers, self.jobs[0].model_key, tokens, self.jobs[0].block_hashes, fingerprint)

    async def ensure(self, *, begun: bool = False) -> None:
        """Makes the jobs, and sees that a live preprocessor holds their pixels.

        Until the reply has begun, the jobs of a revision that has been replaced are made anew.
        """
        if not self.jobs or (not begun and self._roster.superseded(self.jobs[0].model_key, self._workers)):
            self.jobs = await self._prepare(self._roster.preprocessor(self._workers))
            for job in () if self._seeded else self.jobs:
                job.sampling.seed += job.prompt_index  # or a prompt given twice would get one sample twice
            if not self.has_media:
                self._hang_up()
        elif self.has_media and not self._pixels_held():
            members = self._roster.usable("preprocessor", self.jobs[0].model_key)
            again = await self._prepare(members[0] if members else None)
            for job, twin in zip(self.jobs, again, strict=True):
                if [media.digest for media in job.media] != [media.digest for media in twin.media]:
                    raise InvalidRequest("A picture's URL gave other content when it was read again.", param="messages")
                job.media_source.CopyFrom(twin.media_source)

    def _pixels_held(self) -> bool:
        holder = next(job.media_source.id for job in self.jobs if job.media)
        return self._call is not None and not self._call.done() and holder not in self._roster.suspects()

    async def _prepare(self, member: Member | None) -> list[Job]:
        self._hang_up()
        if member is None:
            raise Missing("preprocessor")
        self._call = PreprocessorStub(self._channels.get(member.peer)).Prepare(self._request)
        try:
            prepared = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise from_rpc(error, member.peer) from error
        if not isinstance(prepared, Prepared):
            raise lost(member.peer)
        for job in prepared.jobs:
            own = job.SerializeToString()
            job.CopyFrom(prepared.shared)
            job.MergeFromString(own)
        return list(prepared.jobs)

    def _hang_up(self) -> None:
        if self._call is not None:
            self._call.cancel()
            self._call = None
