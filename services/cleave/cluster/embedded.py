"""A stand-in for redis-server on a machine that has none: `python -m cleave.cluster.embedded SOCKET`."""

import itertools
import socket
import sys
from pathlib import Path
from typing import Any

from fakeredis import TcpFakeServer


class _UnixServer(TcpFakeServer):
    """fakeredis runs the same Lua. On a Unix socket in a private folder, no other user can reach it."""

    address_family = socket.AF_UNIX
    request_queue_size = 128
    _clients = itertools.count()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, _ = super().get_request()
        return connection, ("client", next(self._clients))  # fakeredis tells its clients apart by address


if __name__ == "__main__":
    Path(sys.argv[1]).unlink(missing_ok=True)  # left by one that was killed
    _UnixServer(sys.argv[1]).serve_forever()  # type: ignore[arg-type]
