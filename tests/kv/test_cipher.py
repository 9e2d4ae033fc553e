"""What the network sees of a KV transfer, and what it cannot do to one."""

import asyncio
import contextlib

import pytest
import zmq
import zmq.asyncio
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cleave.kv import buffers, cipher
from cleave.kv.host import HostMemory
from cleave.kv.receiver import KVReceiver
from cleave.kv.sender import open_sender
from cleave.kv.transports.base import TransferError
from cleave.kv.transports.frames import Frames
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from tests.kv.ends import pinned
from tests.kv.pools import BLOCK_BYTES, HEADS, layout_of, random_blocks

BLOCKS = random_blocks(6)


class Ends:
    def __init__(self, sender, receiver, memory):
        self.sender, self.receiver, self.memory = sender, receiver, memory
        self.wire = []  # the sender's messages, as they would have left
        self.meddle = lambda wire: [wire[-1]]  # what leaves in place of the last

    async def transfer(self):
        with self.sender.transfer(0) as transfer:
            self.lease = transfer.lease
            sending = asyncio.create_task(transfer.send(range(6)))
            try:
                await self.receive()
                await sending
                await transfer.finish()
            finally:
                sending.cancel()

    async def receive(self):
        await self.receiver.receive(Peer(address="127.0.0.1:0"), self.lease, "print", pinned(range(6)))


@pytest.fixture
async def ends(monkeypatch):
    monkeypatch.setattr(Frames, "handle_bytes", 2 * BLOCK_BYTES)
    settings = Settings(kv_transport="frames")
    theirs, mine = (HostMemory(layout_of(HEADS), 6, shared=False) for _ in range(2))
    theirs.own[:] = BLOCKS
    async with (
        open_sender(settings, theirs, "print") as sender,
        contextlib.AsyncExitStack() as stack,
    ):
        made = Ends(sender, KVReceiver(settings, mine), mine)
        stack.push_async_callback(made.receiver.close)

        async def send(parts, *_, **__):
            made.wire.append([bytes(frame) for frame in parts[1:]])
            for frames in made.meddle(made.wire):
                await zmq.asyncio.Socket.send_multipart(sender.socket, [parts[0], *frames])

        monkeypatch.setitem(vars(sender.socket), "send_multipart", send)
        yield made


def test_frames_are_plain_aes_gcm_with_their_place_as_the_nonce():
    """Test cases 1 and 2 of McGrew and Viega's GCM specification: a key and a nonce of zeros."""
    assert cipher.FrameCipher(bytes(16)).seal(b"").hex() == "58e2fccefa7e3061367f1d57a4e7455a"
    sealed = cipher.FrameCipher(bytes(16)).seal(bytes(16))
    assert sealed.hex() == "0388dace60b6a392f328c2b971b2fe78" + "ab6e47d42cec13bdf53a67b21257bddf"


async def test_neither_blocks_nor_handles_show_on_the_wire(ends):
    await ends.transfer()
    seen = b"".join(frame for frames in ends.wire for frame in frames)
    assert (ends.memory.own == BLOCKS).all() and len(seen) > BLOCKS.size
    assert b"print" not in seen and not any(block[:16].tobytes() in seen for block in BLOCKS)


async def test_no_key_meets_a_nonce_twice(ends, monkeypatch):
    used = []

    class Recording:
        def __init__(self, key):
            self.key, self.decrypt_into = key, AESGCM(key).decrypt_into

        def encrypt_into(self, nonce, *rest):
            used.append((self.key, nonce))
            AESGCM(self.key).encrypt_into(nonce, *rest)

    monkeypatch.setattr(cipher, "AESGCM", Recording)
    monkeypatch.setattr(Frames, "lane_bytes", 2 * BLOCK_BYTES)
    for _ in range(3):
        await ends.transfer()
    with pytest.raises(TransferError, match="no key"):
        await ends.receive()  # the last lease again
    # Each: three handles and their frames, four lanes opened, three acknowledgements.
    assert len(set(used)) == len(used) == 3 * (6 + 4 + 3) and len({key for key, _ in used}) == 3


def flipped(frame, at):
    return frame[:at] + bytes([frame[at] ^ 1]) + frame[at:][1:]


# Given the first two messages of this transfer, and the first of the one before: what comes instead of the two.
MEDDLING = {
    "a changed handle": lambda one, two, old: [[flipped(one[0], 3), one[1]]],
    "a changed block": lambda one, two, old: [[one[0], flipped(one[1], BLOCK_BYTES)]],
    "a changed tag": lambda one, two, old: [[one[0], flipped(one[1], -1)]],
    "a short frame": lambda one, two, old: [[one[0], one[1][:-1]]],
    "an empty frame": lambda one, two, old: [[one[0], b""]],
    "swapped messages": lambda one, two, old: [two, one],
    "swapped blocks": lambda one, two, old: [[one[0], two[1]], [two[0], one[1]]],
    "another transfer's message": lambda one, two, old: [old],
    "another transfer's blocks": lambda one, two, old: [[one[0], old[1]]],
    "a replay": lambda one, two, old: [one, one],
}


@pytest.mark.parametrize("what", MEDDLING)
async def test_meddling_is_refused_before_it_reaches_the_pool(ends, what):
    await ends.transfer()
    ends.memory.own[:] = 0
    ends.meddle = lambda wire: MEDDLING[what](*wire[3:], wire[0]) if len(wire) == 5 else []
    with pytest.raises(TransferError, match="changed, replayed or reordered"):
        await ends.transfer()
    assert not ends.memory.own[2 if what == "a replay" else 0 :].any()
    ends.meddle = lambda wire: [wire[-1]]
    await ends.transfer()
    assert (ends.memory.own == BLOCKS).all()


def test_a_buffer_is_lent_again_only_when_its_last_view_is_gone():
    view = buffers.borrow(1 << 20).reshape(4, -1)[0].data
    view[:4] = b"mine"
    buffers.borrow(1 << 20)[:] = 0
    assert view[:4] == b"mine"
    del view
    assert buffers.borrow(1 << 20)[:4].tobytes() == b"mine"
