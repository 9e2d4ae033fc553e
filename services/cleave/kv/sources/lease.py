"""The caller's side of a call that leases blocks: they are copied while it lasts, and count only if it ends well."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import grpc
import zmq

from cleave.errors import PeerLost
from cleave.kv.transports.base import TransferError
from cleave.rpc.status import from_rpc
from cleave.v1.cluster_pb2 import Peer

Reply = TypeVar("Reply")


@contextmanager
def leasing(call: "grpc.aio.UnaryStreamCall[Any, Any]", peer: Peer) -> Iterator[None]:
    """Ends the call, and names the peer in whatever went wrong."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise from_rpc(error, peer) from None
    except (TransferError, zmq.ZMQError) as error:
        raise PeerLost(f"The KV transfer from {peer.id} failed: {error}.", member=peer.id) from None
    finally:
        call.cancel()


async def next_reply(call: "grpc.aio.UnaryStreamCall[Any, Reply]") -> Reply:
    if (reply := await call.read()) is grpc.aio.EOF:
        raise TransferError("the call ended early")
    return cast(Reply, reply)


async def last_reply(call: "grpc.aio.UnaryStreamCall[Any, Reply]", copy: Coroutine[Any, Any, None]) -> Reply:
    """Runs `copy` meanwhile. The sender ends the call when the transfer stalls, and keepalive when the sender does."""
    verdict, copying = asyncio.create_task(next_reply(call)), asyncio.create_task(copy)
    try:
        await asyncio.wait([verdict, copying], return_when=asyncio.FIRST_COMPLETED)
        if copying.done():
            copying.result()
        reply = await verdict
        if not copying.done():
            raise TransferError("the call ended before its blocks came")
    finally:
        verdict.cancel()
        copying.cancel()
        await asyncio.gather(verdict, copying, return_exceptions=True)
    await call.code()
    return reply
