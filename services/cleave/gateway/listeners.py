"""The gateway's two public ports, and the TLS on them."""

import logging
import resource
import socket
import ssl
from dataclasses import dataclass

import grpc

from cleave.errors import StartupError
from cleave.rpc.server import check_port, join_address
from cleave.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tls:
    http: ssl.SSLContext
    grpc: grpc.ServerCredentials


def load_tls(settings: Settings) -> Tls | None:
    """The certificate's file may hold the key too."""
    chain, key = settings.ssl_certfile, settings.ssl_keyfile or settings.ssl_certfile
    if key is None:
        return None
    if chain is None:
        raise StartupError("--ssl-keyfile needs --ssl-certfile.")

    def refuse_password() -> str:
        raise StartupError(f"The key in {key} has a password; give one without.")

    try:
        credentials = grpc.ssl_server_credentials([(key.read_bytes(), chain.read_bytes())])
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(chain, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise StartupError(f"The key in {key} does not belong to the certificate in {chain}.") from error
        raise StartupError(f"Cannot use TLS: {chain} must hold a PEM certificate, and {key} its PEM key.") from error
    except OSError as error:
        raise StartupError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return Tls(context, credentials)


def connection_cap(settings: Settings) -> int:
    """For each of the two ports. They leave a quarter of the process's files to its peers and to Redis."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    cap = min(settings.max_connections, files * 3 // 8)
    if cap < settings.max_connections and "max_connections" in settings.model_fields_set:
        log.warning("--max-connections is cut to %d, because `ulimit -n` is %d.", cap, files)
    return cap


def bind_http(settings: Settings) -> socket.socket:
    host = check_port(settings.host, settings.port, "--host and --port")
    family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
    try:
        return socket.create_server((str(host), settings.port), family=family, backlog=2048)
    except OSError as error:
        raise _just_taken(join_address(str(host), settings.port)) from error


def bind_grpc(server: grpc.aio.Server, settings: Settings, tls: Tls | None) -> int:
    port = _default_grpc_port(settings) if settings.grpc_port is None else settings.grpc_port
    # gRPC does not say why it cannot bind, so the port is tried first.
    address = join_address(str(check_port(settings.host, port, "--grpc-port")), port)
    try:
        return server.add_secure_port(address, tls.grpc) if tls else server.add_insecure_port(address)
    except RuntimeError as error:
        raise _just_taken(address) from error


def _default_grpc_port(settings: Settings) -> int:
    if settings.port in (0, 65535):
        return 0
    try:
        check_port(settings.host, settings.port + 1, "--grpc-port")
    except StartupError:
        log.warning("Port %d is taken, so gRPC gets a free one. --grpc-port chooses it.", settings.port + 1)
        return 0
    return settings.port + 1


def _just_taken(address: str) -> StartupError:
    return StartupError(f"Cannot listen on {address}: another process has just taken it.")
