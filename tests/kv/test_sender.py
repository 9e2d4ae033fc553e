"""Who may pull blocks from a worker's ZMQ socket, and what happens when nobody does."""

import asyncio
import socket

import pytest
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from cleave.errors import StartupError
from cleave.kv import sender as sender_module
from cleave.kv.cipher import FrameCipher
from cleave.kv.handles import ZMQ_USER
from cleave.kv.host import HostMemory
from cleave.kv.sender import open_sender
from cleave.kv.transports.base import TransferError
from cleave.ops.base import KVLayout
from cleave.settings import Settings
from cleave.v1.prefill_pb2 import Acknowledgement

SECRET = "the secret of these tests"
LAYOUT = KVLayout.uniform(16, 8, 128, 16)  # 1 MiB a block: well past the size below which pyzmq always copies


@pytest.fixture
async def sender(monkeypatch):
    monkeypatch.setattr(sender_module, "_STALL_SECONDS", 2.0)
    async with open_sender(Settings(cluster_secret=SECRET), HostMemory(LAYOUT, 16, shared=False), "print") as opened:
        yield opened


@pytest.fixture
def dealer():
    context = zmq.asyncio.Context()
    yield context.socket(zmq.DEALER)
    context.destroy(linger=0)


async def pull(dealer, lease, password=None, transport="frames"):
    """Gives the function that sends further acknowledgements."""
    if (password := lease.password if password is None else password) and not dealer.last_endpoint:
        dealer.plain_username, dealer.plain_password = ZMQ_USER.encode(), password.encode()
    if not dealer.last_endpoint:
        dealer.connect(f"tcp://127.0.0.1:{lease.port}")
    cipher = FrameCipher(lease.key, 0)

    async def acknowledge(**fields):
        await dealer.send_multipart([lease.id, b"\0", cipher.seal(Acknowledgement(**fields).SerializeToString())])

    await acknowledge(transport=transport)
    return acknowledge


async def test_a_peer_with_another_password_is_refused(sender, dealer):
    events = dealer.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED)
    with sender.transfer(0) as transfer:
        await pull(dealer, transfer.lease, "some other worker's")
        assert parse_monitor_message(await events.recv_multipart())["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH


@pytest.mark.parametrize("lacks", ["password", "key"])
async def test_a_peer_that_lacks_part_of_the_lease_gets_nothing_and_the_stall_is_noticed(sender, dealer, lacks):
    with sender.transfer(0) as transfer:
        setattr(transfer.lease, lacks, {"password": "", "key": bytes(16)}[lacks])
        await pull(dealer, transfer.lease)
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
    cipher = FrameCipher(transfer.lease.key)
    frames = [cipher.open(frame) for _ in range(2) for frame in await dealer.recv_multipart()]
    assert b"".join(frames[1::2]) == b"\1" * (8 << 20)
    assert not await dealer.poll(0) and sender.blocks_sent == 0


async def test_noise_and_acknowledgements_of_unsent_blocks_are_ignored(sender, dealer):
    with sender.transfer(0) as transfer:
        acknowledge = await pull(dealer, transfer.lease)
        await transfer.send([3])
        finishing, done = asyncio.create_task(transfer.finish()), Acknowledgement(next_block=1).SerializeToString()
        await dealer.send_multipart([b"\xff\xff", b""])
        for lane, forged in (b"\0", done), (b"\0", FrameCipher(transfer.lease.key, 0).seal(done)), (b"", b""):
            await dealer.send_multipart([transfer.lease.id, lane, forged])
        await acknowledge(next_block=2)
        with sender.transfer(0) as later:  # its turn shows that the others have been read
            await pull(dealer, later.lease)
            await later.finish()
        assert not finishing.done()
        await acknowledge(next_block=1)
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
