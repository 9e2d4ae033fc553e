"""Errors across a gRPC call between services."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import grpc

from cleave.errors import CleaveError, PeerLost
from cleave.v1.cluster_pb2 import Failure, Peer

Context = grpc.aio.ServicerContext[Any, Any]

_FAILURE = "cleave-failure-bin"
# Trailers past 8 KiB are refused, and a message may quote what a user sent.
_MESSAGE_CHARACTERS = 800
_PARAM_CHARACTERS = 200


async def abort(context: Context, error: CleaveError) -> NoReturn:
    failure = error.to_failure()
    failure.message = failure.message[:_MESSAGE_CHARACTERS]
    failure.param = failure.param[:_PARAM_CHARACTERS]
    await context.abort(error.grpc_code, error.code, ((_FAILURE, failure.SerializeToString()),))


@asynccontextmanager
async def reporting(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except CleaveError as error:
        await abort(context, error)


def from_rpc(error: grpc.aio.AioRpcError, peer: Peer) -> CleaveError:
    """The error that the peer raised, or else its loss. The call must have been on a `connected` channel."""
    failure = (error.trailing_metadata() or grpc.aio.Metadata()).get(_FAILURE)
    if isinstance(failure, bytes):
        raised = CleaveError.from_failure(Failure.FromString(failure))
        raised.member = raised.member or peer.id
        return raised
    if error.code() == grpc.StatusCode.UNKNOWN:  # an exception in a handler; a broken connection is UNAVAILABLE
        return CleaveError(f"An internal error occurred in {peer.id}; see its log.", member=peer.id)
    return lost(peer)


def lost(peer: Peer) -> PeerLost:
    return PeerLost(f"{peer.id} was lost.", member=peer.id)
