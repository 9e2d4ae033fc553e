"""Rank 0's hold on the other ranks: it starts them, sends them orders, and ends them all when one is lost."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing import Pipe
from threading import Event, Thread
from typing import Self

from cleave.engine.ranks.part import join_group, uses_nccl
from cleave.engine.ranks.pulse import LOADING_TICKS, SERVING_TICKS, TICK_SECONDS, Pinger
from cleave.errors import CleaveError, StartupError
from cleave.kv.memory import KVMemory
from cleave.ops.group import Group
from cleave.ops.rendezvous import Rendezvous
from cleave.settings import Settings
from cleave.v1.prefill_pb2 import SharedPool
from cleave.v1.ranks_pb2 import RankLoaded, RankOrder, RankStart

log = logging.getLogger(__name__)

_GROUP_NUMBERS = count(1000)  # clear of those that a user's own paddle.distributed gives out


class _Follower:
    def __init__(self) -> None:
        (self.line, line), (self.pulse, pulse) = Pipe(), Pipe()
        python = [sys.executable, "-P", "-W", "ignore:No ccache found", "-m", "cleave.engine.ranks.follower"]
        with line, pulse:
            self.process = subprocess.Popen(
                [*python, *map(str, (line.fileno(), pulse.fileno(), os.getpid()))],
                stdin=subprocess.DEVNULL,
                pass_fds=[line.fileno(), pulse.fileno()],
                env={"GLOG_minloglevel": "1"} | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C and Ctrl-Z are for rank 0
            )

    def how_it_ended(self) -> str:
        if (code := self.process.returncode) is None:
            return "is stuck."
        return f"was ended by signal {-code}." if code < 0 else f"exited with status {code}."


class Followers:
    """For the engine's thread. A thread of its own watches the followers."""

    def __init__(self, settings: Settings, role: str) -> None:
        self._settings, self._role = settings, role
        self._followers: list[_Follower] = []
        self._store = Rendezvous(settings.tensor_parallel_size)
        self._serving = False
        self._fatal = False  # whether a loss ends this process
        self._closing, self._ended = Event(), Event()
        self._loss = ""

    def __enter__(self) -> Self:
        started: Future[None] = Future()
        Thread(target=self._keep, args=[started], name="followers", daemon=True).start()
        started.result()
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()
        self._ended.wait()
        for follower in self._followers:
            follower.line.close()

    def dismiss(self) -> None:
        """From any thread. It does not wait for their end."""
        self._closing.set()

    def connect(self) -> Group:
        """The followers then load their shares."""
        private = {"api_key", "admin_api_key", "cluster_secret", "redis_url", "redis_password"}
        settings = self._settings.model_dump_json(exclude=private)
        start = RankStart(
            settings=settings, role=self._role, store_port=self._store.port, group_number=next(_GROUP_NUMBERS)
        )
        with self.in_step():
            for start.rank, follower in enumerate(self._followers, 1):
                follower.line.send_bytes(start.SerializeToString())
            start.rank = 0
            self._fatal = uses_nccl(self._settings)  # nothing else ends NCCL's wait for a lost rank
            try:
                return join_group(self._settings, start)
            finally:
                self._fatal = False

    def agree(self, fingerprint: str, blocks: int) -> int:
        """The number of KV blocks that every rank has room for."""
        reports = [RankLoaded.FromString(answer) for answer in self._answers()]
        if other := next((report.fingerprint for report in reports if report.fingerprint != fingerprint), None):
            raise StartupError(f"The ranks of a worker must compute alike, but one has {fingerprint} and one {other}.")
        return min(blocks, *(report.blocks for report in reports))

    def add_shards(self, memory: KVMemory) -> None:
        """Has each follower allocate its heads of the pool, and maps them into `memory`."""
        with self.in_step():
            self.order(RankOrder(allocate=memory.blocks))
        for answer in self._answers():
            memory.join(SharedPool.FromString(answer))
        self._fatal = uses_nccl(self._settings)

    def begin_serving(self) -> None:
        """From now on a few seconds of silence are a loss, and a worker exits on one."""
        self._serving = True
        self._fatal = self._fatal or self._role != "offline"
        if self._ended.is_set():
            raise StartupError(self._loss)

    def order(self, order: RankOrder) -> None:
        """Only within `in_step`."""
        data = order.SerializeToString()
        for follower in self._followers:
            follower.line.send_bytes(data)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """For what all ranks must finish together. After any fault in it they are out of step, so the group ends."""
        failure = CleaveError if self._serving else StartupError
        if self._ended.is_set():
            raise failure(self._loss or "The ranks have ended after an earlier error.")
        try:
            yield
        except Exception as error:
            self._ended.wait(4 * TICK_SECONDS)  # the cause may be a follower's end, which the watch is about to name
            self.dismiss()
            self._ended.wait()
            if self._loss:
                raise failure(self._loss) from error
            raise

    def _answers(self) -> list[bytes]:
        with self.in_step():
            return [follower.line.recv_bytes() for follower in self._followers]

    def _keep(self, started: Future[None]) -> None:
        """The followers' parent thread, since Linux ends them with the thread that started them."""
        lost = None
        try:
            with self._store:
                try:
                    for _ in range(1, self._settings.tensor_parallel_size):
                        self._followers.append(_Follower())
                except Exception as error:
                    started.set_exception(StartupError(f"Cannot start a rank: {error}."))
                    return
                started.set_result(None)
                pinger = Pinger([follower.pulse for follower in self._followers])
                while lost is None and not self._closing.wait(TICK_SECONDS):
                    watched = self._serving and self._role != "offline"
                    lost = pinger.tick(SERVING_TICKS if self._serving else LOADING_TICKS, watched=watched)
        finally:
            self._end(lost)

    def _end(self, lost: tuple[int, str] | None) -> None:
        for follower in self._followers:
            follower.process.kill()
        for follower in self._followers:
            with suppress(subprocess.TimeoutExpired):  # stuck in a driver
                follower.process.wait(SERVING_TICKS * TICK_SECONDS)
            follower.pulse.close()
        if lost is not None:
            rank, cause = lost
            self._loss = f"Rank {rank} {cause or self._followers[rank - 1].how_it_ended()}"
            if self._fatal:
                log.critical("%s A group fails as one, so this process exits.", self._loss)
                os._exit(1)
        self._ended.set()
