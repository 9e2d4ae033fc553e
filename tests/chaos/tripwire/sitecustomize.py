"""Has a worker kill or freeze itself in mid-fetch: once it has sent a peer its handles, and before it hears back.

Python imports this as it starts, if this folder is on PYTHONPATH. The file `armed` in CHAOS_TRIPWIRE names the signal.
The first holder to see it renames it to its own process id.
"""

import os
import signal
import sys
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path


def lay(folder):
    from cleave.kv.lender import BlockLender
    from cleave.kv.sender import Transfer

    lending, read, finish = ContextVar("lending", default=False), BlockLender.Read, Transfer.finish

    async def noted_read(*given):
        lending.set(True)
        await read(*given)

    async def tripping_finish(transfer):
        if lending.get():
            with suppress(FileNotFoundError):
                taken = (folder / "armed").rename(folder / str(os.getpid()))
                os.kill(os.getpid(), signal.Signals[taken.read_text()])
        await finish(transfer)

    BlockLender.Read, Transfer.finish = noted_read, tripping_finish


if {"prefill", "decode"} & set(sys.orig_argv):
    lay(Path(os.environ["CHAOS_TRIPWIRE"]))
