"""Only a peer that may have had a request counts as lost under it, since that is a strike against the request."""

import asyncio
import signal
import sys

import grpc
import pytest

from cleave.errors import CleaveError, PeerLost, PeerUnavailable
from cleave.rpc.channels import Channels
from cleave.rpc.streams import Streams
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.decode_pb2 import DecodeOrders, DecodeStart
from cleave.v1.decode_pb2_grpc import DecodeStub
from tests.cluster.launch import Process

# Meets its fate once it has an order: an exception for 0, or else that signal.
PEER = """
import asyncio, os, signal, sys, grpc
from cleave.rpc import options
from cleave.rpc.server import listen
from cleave.settings import Settings
from cleave.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server

class Doomed(DecodeServicer):
    async def Link(self, orders, context):
        await context.read()
        if not int(sys.argv[1]):
            raise KeyError
        os.kill(os.getpid(), int(sys.argv[1]))
        await asyncio.Event().wait()

async def main():
    server = grpc.aio.server(options=options.SERVER)
    add_DecodeServicer_to_server(Doomed(), server)
    address = listen(server, Settings(cluster_secret=sys.argv[2] or None))
    await server.start()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stop := asyncio.Event()).set)
    print("listening on", address, flush=True)
    await stop.wait()
    await server.stop(None)

asyncio.run(main())
"""


class Failures(asyncio.Queue):
    fail = asyncio.Queue.put_nowait


async def failure_of_a_stream(streams, peer):
    streams.open(peer, failures := Failures())
    streams.start(peer, DecodeStart())
    error = await asyncio.wait_for(failures.get(), 30)
    assert error.member == peer.id
    return type(error)


@pytest.mark.parametrize(
    ("fate", "secret", "first", "later"),
    [
        (0, "", CleaveError, CleaveError),
        (signal.SIGTERM, "", PeerLost, PeerUnavailable),
        (signal.SIGKILL, "a secret for tests only", PeerLost, PeerUnavailable),
        (signal.SIGSTOP, "a secret for tests only", PeerLost, PeerUnavailable),
    ],
)
async def test_a_fault_a_loss_and_a_peer_out_of_reach_are_told_apart(fate, secret, first, later):
    channels = Channels(Settings(cluster_secret=secret or None))
    streams = Streams(channels, lambda channel: DecodeStub(channel).Link(), DecodeOrders, lambda step: step.outputs)
    with Process([sys.executable, "-c", PEER, str(int(fate)), secret]) as process:
        peer = Peer(id="doomed", address=process.wait_for(r"listening on (\S+)")[1])
        assert await failure_of_a_stream(streams, peer) is first
        if fate:  # a call fails a moment before its channel knows that the connection has gone
            await channels.get(peer).wait_for_state_change(grpc.ChannelConnectivity.READY)
        assert await failure_of_a_stream(streams, peer) is later
    await channels.close()
