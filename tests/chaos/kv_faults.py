"""Faults in where KV is kept: holders that fail in mid-fetch, and a disk that is damaged or full."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import psutil


class KVFaults:
    """For a cluster with these `flags` and this `env`. Only root can mount the small disk that is to be filled."""

    def __init__(self):
        self._stack = contextlib.ExitStack()
        self._wire, self._disk = (Path(self._stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        self.kinds = [("holder", "SIGKILL"), ("holder", "SIGSTOP"), ("disk", "damage")]
        if os.geteuid() == 0:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", self._disk], check=True)
            self._stack.callback(subprocess.run, ["umount", "--lazy", self._disk], check=True)
            self.kinds.append(("disk", "fill"))
        self.flags = ("--kv-disk-dir", self._disk, "--kv-disk-bytes", "200MiB")
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent / "tripwire"), os.environ.get("PYTHONPATH")]))
        self.env = {"PYTHONPATH": path, "CHAOS_TRIPWIRE": str(self._wire)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    async def trip(self, signal_name, chance):
        """The next worker that gives blocks to another, once it has sent itself the signal. None if it has gone."""
        (self._wire / "draft").write_text(signal_name)
        armed = (self._wire / "draft").rename(self._wire / "armed")
        async with asyncio.timeout(300):
            while armed.exists():
                self.damage(chance, newest=16)  # or the disk would have all that a peer has
                await asyncio.sleep(0.2)
        await asyncio.sleep(0.2)
        (taken,) = self._wire.iterdir()
        taken.unlink()
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(int(taken.name))

    def damage(self, chance, newest=None):
        """Changes a byte of each file, cuts it short or removes it."""
        files = []
        for path in self._disk.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                files.append((path.stat().st_ctime, path))
        for _, path in sorted(files, reverse=True)[:newest]:
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                place, how = chance.randrange(file.seek(0, os.SEEK_END) or 1), chance.random()
                if how < 0.6:
                    os.pwrite(file.fileno(), bytes(~byte & 0xFF for byte in os.pread(file.fileno(), 1, place)), place)
                elif how < 0.8:
                    file.truncate(place)
                else:
                    path.unlink()

    async def fill(self, seconds):
        """Takes all the room there is, and whatever the workers free."""
        with tempfile.TemporaryFile(dir=self._disk, buffering=0) as ballast:
            for _ in range(10 * seconds):
                with contextlib.suppress(OSError):
                    while True:
                        ballast.write(bytes(1 << 20))
                await asyncio.sleep(0.1)
