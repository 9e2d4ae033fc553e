"""The program of every rank but the first: it loads its share, and makes the model calls that rank 0 makes."""

import ctypes
import gc
import logging
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from threading import Thread

import numpy as np

from cleave.adapters.store import fetch_adapter
from cleave.checkpoint.source import open_checkpoint
from cleave.engine.ranks.batches import unpack_batch
from cleave.engine.ranks.part import join_group, load_part
from cleave.engine.ranks.pulse import answer_pings, say_last
from cleave.errors import CleaveError
from cleave.models.base import Decoder
from cleave.resources.kv_blocks import pool_blocks
from cleave.settings import Settings
from cleave.v1.ranks_pb2 import RankLoaded, RankOrder, RankStart

_PR_SET_PDEATHSIG = 1


def follow(line: Connection) -> None:
    start = RankStart.FromString(line.recv_bytes())
    settings = Settings.model_validate_json(start.settings)
    checkpoint = open_checkpoint(settings, weights=True)
    part = load_part(settings, checkpoint, start.role, join_group(settings, start))
    ops, model, width = part.ops, part.model, checkpoint.config.hidden_size
    assert isinstance(model, Decoder)
    blocks = pool_blocks(settings, checkpoint, model.layout, ops.device)
    line.send_bytes(RankLoaded(fingerprint=part.fingerprint, blocks=blocks).SerializeToString())

    memory = part.allocate(RankOrder.FromString(line.recv_bytes()).allocate, shared=True)
    cache = ops.tensors.kv_cache(memory.own, model.layout)
    line.send_bytes(memory.place.SerializeToString())
    gc.freeze()

    while True:
        order = RankOrder.FromString(line.recv_bytes())
        if order.HasField("forward"):
            model.forward(unpack_batch(order.forward), cache)
        elif order.HasField("place"):
            adapter = order.place.adapter
            model.place_adapter(order.place.slot, model.lora.load(adapter, fetch_adapter(settings, adapter)))
        else:
            hidden = ops.gather(ops.tensors.from_numpy(np.zeros((order.logits, width), np.float32)), width)
            model.logits(hidden, np.array(order.adapters, np.int32).reshape(-1, 3) if order.adapters else None)


def main() -> None:
    line, pulse, leader = map(int, sys.argv[1:])
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to all of a service's processes, they must let rank 0 drain
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # for a follower that is frozen when rank 0 dies
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    logging.disable()  # rank 0 speaks for the worker
    answers = Connection(pulse)
    Thread(target=answer_pings, args=[answers, leader], name="pulse", daemon=True).start()
    try:
        follow(Connection(line))
    except CleaveError as error:
        say_last(answers, error.message)
    except EOFError:
        pass
    except Exception:
        say_last(answers, traceback.format_exc())
    finally:
        os._exit(1)  # a library's destructors may wait for the other ranks


if __name__ == "__main__":
    main()
