"""Checks a handle before any block is read by it."""

from google.protobuf.message import DecodeError

from cleave.kv.memory import Frame
from cleave.kv.transports.base import TransferError
from cleave.v1.prefill_pb2 import Handle, Lease

# One connection keeps a core busy at a fraction of a fast network's pace, so handles may take turns on several.
LANES = 8
ZMQ_USER = "cleave"


def read_handle(data: Frame, lease: Lease, fingerprint: str, wanted: range) -> Handle:
    """`wanted` are the places in the sequence of the blocks that have yet to come."""
    try:
        handle = Handle.FromString(bytes(data))
    except DecodeError:
        raise TransferError("a handle cannot be parsed") from None
    if handle.lease != lease.id or handle.pool != lease.pool.token:
        raise TransferError("a handle belongs to another lease")
    if handle.fingerprint != fingerprint:
        raise TransferError("a handle has another fingerprint")
    if handle.first_block != wanted.start:
        raise TransferError("a handle is out of order")
    if not 0 < len(handle.blocks) <= len(wanted):
        raise TransferError("a handle does not fit the blocks that were asked for")
    if max(handle.blocks) >= lease.pool.blocks:
        raise TransferError("a block lies outside its pool")
    return handle
