"""The TCP store at which the ranks of a group leave their addresses for one another.

Paddle's own server listens on every interface, whatever host it is given. This one serves Paddle's clients on the
loopback interface alone, and stops listening once every rank has come.
"""

import socket
import struct
from contextlib import suppress
from threading import Condition, Thread
from typing import BinaryIO, Self

HOST = "127.0.0.1"

# As phi/core/distributed/store/tcp_store.h numbers them. Making a group takes no other command.
_GET, _SET, _WAIT = 1, 3, 4
_STOP_WAIT = 1
_CODE, _LENGTH = struct.Struct("i"), struct.Struct("N")


class Rendezvous:
    """Leaving it ends any client's wait with an error."""

    def __init__(self, ranks: int) -> None:
        self._listener = socket.create_server((HOST, 0))
        self.port: int = self._listener.getsockname()[1]
        self._ranks = ranks
        self._clients: list[socket.socket] = []
        self._values: dict[bytes, bytes] = {}
        self._changed = Condition()
        self._closed = False

    def __enter__(self) -> Self:
        Thread(target=self._accept, name="store", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for each in (self._listener, *self._clients):
                with suppress(OSError):  # it has ended already
                    each.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            for _ in range(self._ranks):
                client, _ = self._listener.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._changed:
                    self._clients.append(client)
                Thread(target=self._serve, args=[client], name="store", daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, client.makefile("rb") as file, suppress(OSError, struct.error):
            while not self._closed:
                (command,), key = _CODE.unpack(file.read(_CODE.size)), _read_sized(file)
                if command == _SET:
                    self._set(key, _read_sized(file))
                elif command in (_GET, _WAIT) and (value := self._get(key)) is not None:
                    client.sendall(_LENGTH.pack(len(value)) + value if command == _GET else _CODE.pack(_STOP_WAIT))
                else:
                    return

    def _set(self, key: bytes, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def _get(self, key: bytes) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: key in self._values or self._closed)
            return self._values.get(key)


def _read_sized(file: BinaryIO) -> bytes:
    return file.read(*_LENGTH.unpack(file.read(_LENGTH.size)))
