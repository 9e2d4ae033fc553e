"""Builds the Dockerfiles, and unpacks each image into a folder that containers can run from."""

import json
import os
import shutil
import ssl
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

REDIS = "docker.io/library/redis:7.2-alpine"

_CERTIFICATES = "/etc/ssl/certs/host.pem"
_PYTHON = f"""
FROM scratch
COPY . /
RUN ln -s /usr/bin/python3 /usr/local/bin/python && rm /usr/lib/python3*/EXTERNALLY-MANAGED
ENV PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
ENV SSL_CERT_FILE={_CERTIFICATES} PIP_CERT={_CERTIFICATES}
"""
_REDIS = """
FROM localhost/python
RUN apt-get update && apt-get install -y --no-install-recommends redis-server
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result.stdout.strip()


@dataclass(frozen=True)
class Image:
    """Its files, and the `config` of the OCI image specification."""

    root: Path
    config: dict

    @property
    def variables(self):
        return dict(each.split("=", 1) for each in self.config["Env"])

    def size(self, folder=""):
        """In bytes, unpacked."""
        return int(run("du", "--summarize", "--bytes", self.root / folder).split()[0])


class Docker:
    """Pulls the images that the Dockerfiles and the chart name."""

    def build(self, context, target, root):
        identity = run(
            "docker", "build", "--quiet", "--file", context / "deploy/Dockerfile", "--target", target, context
        )
        return self._unpack(identity, root)

    def redis(self, root):
        run("docker", "pull", REDIS)
        return self._unpack(REDIS, root)

    def _unpack(self, image, root):
        container = run("docker", "create", image)
        with tempfile.NamedTemporaryFile(dir=root.parent) as archive:
            run("docker", "export", "--output", archive.name, container)
            run("docker", "rm", "--volumes", container)
            root.mkdir()
            run("tar", "--extract", "--numeric-owner", "--file", archive.name, "--directory", root)
        return json.loads(run("docker", "image", "inspect", image))[0]["Config"]


class Buildah:
    """Needs no engine and pulls nothing: Debian's Python and Redis stand in for the images of those names."""

    def __init__(self, folder):
        self._folder = folder
        self._command = ["buildah", "--storage-driver=vfs", f"--root={folder}/layers", f"--runroot={folder}/run"]

    def build(self, context, target, root):
        self._make_python()
        dockerfile = context / "deploy/Dockerfile"
        self._build("built", "--file", dockerfile, "--target", target, "--build-arg=PYTHON=localhost/python", context)
        return self._unpack("built", root)

    def redis(self, root):
        self._make_python()
        with tempfile.TemporaryDirectory() as empty:
            self._build("built", "--file=-", empty, input=_REDIS)
        return self._unpack("built", root)

    def _make_python(self):
        if "localhost/python" in run(*self._command, "images"):
            return
        with tempfile.TemporaryDirectory(dir=self._folder) as context:
            packages = "--include=python3,python3-pip,ca-certificates,netbase,tzdata"
            run("debootstrap", "--variant=minbase", packages, "bookworm", context)
            for folder in ("dev", "var/cache/apt/archives", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
                shutil.rmtree(Path(context, folder))
                Path(context, folder).mkdir()
            # The build trusts whom this host does, such as a proxy on the way to PyPI.
            shutil.copy(ssl.get_default_verify_paths().cafile, context + _CERTIFICATES)
            self._build("python", "--file=-", context, input=_PYTHON)

    def _build(self, name, *arguments, **options):
        run(*self._command, "build", "--isolation=chroot", "--pull-never", "--tag", name, *arguments, **options)

    def _unpack(self, image, root):
        config = json.loads(run(*self._command, "inspect", "--type=image", image))["OCIv1"]["config"]
        container = run(*self._command, "from", "--pull-never", image)
        run("cp", "--archive", "--link", run(*self._command, "mount", container), root)
        run(*self._command, "rm", container)
        run(*self._command, "rmi", image)  # vfs keeps a whole copy of each layer
        return config


class Images:
    """Those in `folder`, each built when it is first asked for."""

    def __init__(self, folder):
        self._folder = folder
        has_engine = shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0
        self._builder = Docker() if has_engine else Buildah(folder)

    def cleave(self, context, target, tag):
        return self._get(f"{target}-{tag}", lambda root: self._builder.build(context, target, root))

    def redis(self):
        return self._get("redis", self._builder.redis)

    def _get(self, name, build):
        root, config = self._folder / name, self._folder / f"{name}.json"
        if not config.exists():
            shutil.rmtree(root, ignore_errors=True)
            config.write_text(json.dumps(build(root)))
            os.chmod(root, 0o755)
        return Image(root, json.loads(config.read_text()))
