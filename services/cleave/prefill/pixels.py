"""Fetches a job's images from the preprocessor that holds them."""

from collections.abc import Iterable

import grpc

from cleave.errors import PeerLost, PeerUnavailable
from cleave.rpc.channels import Channels
from cleave.rpc.status import from_rpc
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.preprocessor_pb2 import Pixels, PixelsRequest
from cleave.v1.preprocessor_pb2_grpc import PreprocessorStub


async def fetch_pixels(channels: Channels, source: Peer, digests: Iterable[bytes]) -> dict[bytes, Pixels]:
    try:
        stub = PreprocessorStub(await channels.connected(source))
        return {digest: await stub.FetchPixels(PixelsRequest(digest=digest)) for digest in digests}
    except (grpc.aio.AioRpcError, PeerUnavailable) as error:
        # Whatever the cause, the gateway's remedy is the same: prepare the request again.
        cause = (error if isinstance(error, PeerUnavailable) else from_rpc(error, source)).message
        raise PeerLost(f"An image could not be fetched from {source.id}: {cause}", member=source.id) from None
