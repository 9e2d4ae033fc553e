"""AES-128-GCM for all that a KV transfer sends over ZMQ, under a key that is drawn for its lease alone.

A frame's nonce is its stream and its number in that stream. It is not sent, so a frame opens only in its own place.
Each stream has one writer: the sender has one, and the receiver has one for each lane.
"""

from struct import pack

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cleave.kv.buffers import borrow
from cleave.kv.memory import Frame
from cleave.kv.transports.base import TransferError

KEY_BYTES = 16
TAG_BYTES = 16


class FrameCipher:
    """One end of one stream: the acknowledgements on `lane`, or without it the sender's frames."""

    def __init__(self, key: bytes, lane: int | None = None) -> None:
        self._aead = AESGCM(key)
        self._stream = 0 if lane is None else 1 + lane
        self._count = 0

    def seal(self, data: Frame) -> memoryview:
        nonce, sealed = self._nonce(), borrow(len(data) + TAG_BYTES).data
        self._count += 1
        self._aead.encrypt_into(nonce, data, None, sealed)
        return sealed

    def open(self, sealed: Frame) -> memoryview:
        """A frame that is refused takes no place in the stream."""
        data = borrow(max(0, len(sealed) - TAG_BYTES)).data
        try:
            self._aead.decrypt_into(self._nonce(), sealed, None, data)
        except InvalidTag:
            raise TransferError("a frame has been changed, replayed or reordered") from None
        self._count += 1
        return data

    def _nonce(self) -> bytes:
        return pack("<IQ", self._stream, self._count)
