"""Runs a program from an image with bubblewrap: as process 1, under its own user, on a read-only root."""

import json
import os
import signal
import subprocess
from pathlib import Path

_SHARED_MEMORY = 64 << 20  # what Docker and containerd give


def make_volume(folder, user=0, group=0, mode=0o777):
    folder.mkdir(parents=True, exist_ok=True)
    os.chown(folder, user, group)
    folder.chmod(mode)
    return folder


class Sandbox:
    """What the containers of one pod share: a network namespace, a host name and the names in /etc/hosts."""

    def __init__(self, network, folder, address, names):
        self.link, self.folder = network.attach(address), make_volume(folder, mode=0o755)
        lines = [
            f"{number} {name}\n" for name, number in {"localhost": "127.0.0.1", folder.name: address, **names}.items()
        ]
        (folder / "hosts").write_text("".join(lines))
        (folder / "resolv.conf").write_text("")


class Container:
    """`mounts` gives, by their paths inside, a folder and whether it is read-only. The rest is as in `Popen`."""

    def __init__(self, sandbox, image, command, variables, user, group, mounts):
        self.image = image
        mounts = mounts | {f"/etc/{name}": (sandbox.folder / name, True) for name in ("hosts", "resolv.conf")}
        options = [
            *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--as-pid-1", "--die-with-parent"),
            *("--hostname", sandbox.folder.name, "--chdir", image.config.get("WorkingDir") or "/", "--clearenv"),
            *("--ro-bind", image.root, "/", "--proc", "/proc", "--ro-bind", "/sys", "/sys"),
            *("--dev", "/dev", "--size", _SHARED_MEMORY, "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
        ]
        for path, (source, read_only) in sorted(mounts.items()):
            _make_mount_point(image.root, path, source)
            options += ["--ro-bind" if read_only else "--bind", source, path]
        for name, value in ({"HOSTNAME": sandbox.folder.name} | image.variables | variables).items():
            options += ["--setenv", name, value]
        # The user is changed first, so that it is real: files are opened with its rights.
        as_user = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
        report, told = os.pipe()
        with (sandbox.folder / "log").open("ab") as log, open(report) as info:
            words = [*sandbox.link.enter, *as_user, "bwrap", "--info-fd", told, *options, "--", *command]
            self._outer = subprocess.Popen(
                list(map(str, words)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[told],
                process_group=0,
            )
            os.close(told)
            said = info.read()
        assert said, (sandbox.folder / "log").read_text()
        self.pid = json.loads(said)["child-pid"]
        self.poll, self.wait = self._outer.poll, self._outer.wait

    def terminate(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)

    def kill(self):
        self._outer.kill()

    def status(self, field):
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def _make_mount_point(root, path, source):
    point = root / path.replace("/var/run/", "/run/").lstrip("/")  # an absolute link, which would lead to the host's
    assert point.resolve().is_relative_to(root.resolve())
    if source.is_dir():
        point.mkdir(parents=True, exist_ok=True)
    else:
        point.touch()
