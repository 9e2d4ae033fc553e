"""Who may pull blocks from a worker's ZMQ socket, and what happens when nobody does."""

import asyncio
import socket

import numpy as np
import pytest
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from cleave.errors import StartupError
from cleave.kv import sender as sender_module
from cleave.kv.host import HostMemory
from cleave.kv.sender import open_sender
from cleave.kv.transports.base import TransferError
from cleave.ops.base import KVLayout
from cleave.rpc.secret import curve_keypair
from cleave.settings import Settings
from cleave.v1.prefill_pb2 import Acknowledgement

SECRET = "the secret of these tests"
LAYOUT = KVLayout.uniform(16, 8, 128, 16)  # 1 MiB a block: well past the size below which pyzmq always copies


@pytest.fixture
async def sender(monkeypatch):
    monkeypatch.setattr(sender_module, "_STALL_SECONDS", 3.0)
    async with open_sender(Settings(cluster_secret=SECRET), HostMemory(LAYOUT, 16, shared=False), "print") as opened:
        yield opened


@pytest.fixture
def dealer():
    context = zmq.asyncio.Context()
    yield context.socket(zmq.DEALER)
    context.destroy(linger=0)


async def pull(dealer, lease, secret=SECRET, transport="frames"):
    if secret is not None:
        dealer.curve_publickey, dealer.curve_secretkey = curve_keypair(secret)
        dealer.curve_serverkey = curve_keypair(SECRET)[0]
    dealer.connect(f"tcp://127.0.0.1:{lease.port}")
    await dealer.send(Acknowledgement(lease=lease.id, transport=transport).SerializeToString())


async def test_a_peer_with_the_public_key_and_a_lease_but_not_the_secret_is_refused(sender, dealer):
    events = dealer.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED)
    with sender.transfer(0) as transfer:
        await pull(dealer, transfer.lease, "some other cluster's secret")
        assert parse_monitor_message(await events.recv_multipart())["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH


async def test_a_peer_without_curve_gets_nothing_and_the_stall_is_noticed(sender, dealer):
    with sender.transfer(0) as transfer:
        await pull(dealer, transfer.lease, None)
        with pytest.raises(TransferError, match=f"nothing came to port {transfer.lease.port}"):
            await transfer.send([0])
    assert not await dealer.poll(0)


async def test_few_frames_queue_for_a_silent_receiver_and_they_never_show_a_blocks_next_owner(sender, dealer):
    sender.transports["frames"].memory.own[:] = 1
    dealer.rcvhwm = 1
    with sender.transfer(0) as transfer:
        await pull(dealer, transfer.lease)
        with pytest.raises(TransferError, match="nothing came"):
            await transfer.send(range(16))
    sender.transports["frames"].memory.own[:] = 2
    frames = [frame for _ in range(4) for frame in (await dealer.recv_multipart())[1:]]
    assert len(frames) == 8 and (np.frombuffer(b"".join(frames), np.uint8) == 1).all()
    assert not await dealer.poll(0) and sender.blocks_sent == 0


async def test_noise_and_acknowledgements_of_unsent_blocks_are_ignored(sender, dealer):
    with sender.transfer(0) as transfer:
        await pull(dealer, transfer.lease)
        await transfer.send([3])
        finishing = asyncio.create_task(transfer.finish())
        await dealer.send_multipart([b"\xff\xff", b""])
        await dealer.send(Acknowledgement(lease=transfer.lease.id, next_block=2).SerializeToString())
        with sender.transfer(0) as later:  # its turn shows that the others have been read
            await dealer.send(Acknowledgement(lease=later.lease.id).SerializeToString())
            await later.finish()
        assert not finishing.done()
        await dealer.send(Acknowledgement(lease=transfer.lease.id, next_block=1).SerializeToString())
        await finishing
    assert sender.blocks_sent == 1


async def test_a_transport_that_the_sender_lacks_fails_the_transfer(sender, dealer):
    with sender.transfer(0) as transfer:
        await pull(dealer, transfer.lease, transport="pigeon")
        with pytest.raises(TransferError, match="transport that this worker lacks"):
            await transfer.send([0])


async def test_a_taken_port_ends_start_up():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="--kv-port"):
        async with open_sender(Settings(kv_port=taken.getsockname()[1]), HostMemory(LAYOUT, 1, shared=False), ""):
            pass
