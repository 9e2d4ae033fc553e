"""One process that the launcher keeps running."""

import asyncio
import contextlib
import ctypes
import logging
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from cleave.cli.stall import Stall
from cleave.settings import Settings

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_STEADY = 3.0  # seconds: a process that dies sooner than this after its start is restarted with a growing delay
_LONGEST_DELAY = 10.0


def _die_with_launcher() -> None:
    """The kernel's kill also ends a process that is stopped or stuck. Services watch their socket as well."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Child:
    """A Cleave service, or with `command` some other program."""

    def __init__(self, role: str, settings: Settings, command: Sequence[str] = ()) -> None:
        self.role = role
        self.settings = settings
        self.member_id = ""  # once it has joined the cluster
        self.host = ""  # as it was at the start: a laptop's name can change with its network
        self.silent_checks = 0
        self.ending = ""  # how its last run ended, as a predicate
        self._command = command
        self._stall: Stall | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._line: socket.socket | None = None
        self._started = self._delay = 0.0

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def suspended(self) -> bool:
        stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return self.running and psutil.Process(self.pid).status() in stopped

    def stalled(self) -> bool:
        """Asked each second while it starts."""
        return self.running and self._stall is not None and self._stall.look()

    async def run(self) -> str:
        """Starts it and waits for its end. Gives what it said of a failed start, if anything."""
        self.member_id, self.ending, self.silent_checks, self._started = "", "", 0, time.monotonic()
        try:
            line = self._start()
        except OSError as error:
            self.ending = f"could not be run: {error.strerror}"
            return ""
        loop, said = asyncio.get_running_loop(), b""
        with contextlib.suppress(ConnectionError):
            if not self._command:
                await loop.sock_sendall(line, self.settings.model_dump_json(exclude_unset=True).encode() + b"\n")
            while chunk := await loop.sock_recv(line, 4096):
                said += chunk
        await self.wait()
        self.ending = self.ending or self._how_it_ended()
        return said.decode()

    def _start(self) -> socket.socket:
        self._line, far_end = socket.socketpair()
        self._line.setblocking(False)
        self.host = socket.gethostname()
        own = [sys.executable, "-P", "-m", "cleave", self.role, "--launcher-socket", str(far_end.fileno())]
        with far_end:
            # In its own session, so that Ctrl-C reaches only the launcher, which stops the services in order.
            self._process = subprocess.Popen(
                self._command or own,
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
                preexec_fn=_die_with_launcher,
            )
        self._stall = Stall(self.pid)
        return self._line

    async def wait(self) -> None:
        while self.running:
            await asyncio.sleep(0.02)
        if self._line is not None:
            self._line.close()  # no sooner: a service takes that for the launcher's death, and exits

    def kill(self, why: str) -> None:
        if self.running:
            self.ending = f"{why}, and was killed"
            self.send(signal.SIGKILL)

    def _how_it_ended(self) -> str:
        assert self._process is not None
        if (code := self._process.returncode) == -signal.SIGKILL and not self.member_id:
            return "was ended by SIGKILL, as when the machine is out of memory"
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def restart_delay(self) -> float:
        steady = self.member_id or time.monotonic() - self._started > max(_STEADY, self._delay)
        self._delay = 0.0 if steady else min(2 * self._delay + 0.25, _LONGEST_DELAY)
        return self._delay

    def send(self, number: signal.Signals) -> None:
        if self._process is not None:
            self._process.send_signal(number)


def redis_command(socket: Path) -> list[str]:
    if server := shutil.which("redis-server") or shutil.which("redis-server", path=Path(sys.executable).parent):
        quiet = ["--save", "", "--dir", str(socket.parent), "--logfile", "/dev/null"]
        return [server, "--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "600", *quiet]
    log.info("No redis-server on PATH: using an embedded Redis, which is slower.")
    return [sys.executable, "-P", "-m", "cleave.cluster.embedded", str(socket)]
