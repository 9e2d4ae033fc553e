"""One process that the launcher keeps running."""

import asyncio
import contextlib
import ctypes
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil

from cleave.settings import Settings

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
        self._command = command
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
        return self.running and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def start(self) -> None:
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
        self.member_id, self.silent_checks, self._started = "", 0, time.monotonic()

    async def ended(self) -> str:
        """Hands over the settings and waits for the end. Gives what the process said of a failed start, if anything."""
        assert self._line is not None
        loop, said = asyncio.get_running_loop(), b""
        with contextlib.suppress(ConnectionError):
            if not self._command:
                await loop.sock_sendall(self._line, self.settings.model_dump_json(exclude_unset=True).encode() + b"\n")
            while chunk := await loop.sock_recv(self._line, 4096):
                said += chunk
        await self.wait()
        self._line.close()  # not when this is cancelled: a service takes that for the launcher's death, and exits
        return said.decode()

    async def wait(self) -> None:
        while self.running:
            await asyncio.sleep(0.02)

    def how_it_ended(self) -> str:
        assert self._process is not None
        code = self._process.returncode
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def restart_delay(self) -> float:
        steady = self.member_id or time.monotonic() - self._started > max(_STEADY, self._delay)
        self._delay = 0.0 if steady else min(2 * self._delay + 0.25, _LONGEST_DELAY)
        return self._delay

    def send(self, number: signal.Signals) -> None:
        if self._process is not None:
            self._process.send_signal(number)
