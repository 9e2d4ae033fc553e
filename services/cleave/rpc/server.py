"""Where a service listens for its peers."""

import ipaddress
import socket

import grpc

from cleave.errors import StartupError
from cleave.rpc.secret import tls_identity
from cleave.settings import Settings


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_port(host: str, port: int, flag: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The address that `host` names, if `port` can be taken there."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return ipaddress.ip_address(probe.getsockname()[0])
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise StartupError(f"Cannot listen on {join_address(host, port)}: {reason}. Check {flag}.") from error


def listen(server: grpc.aio.Server, settings: Settings) -> str:
    """Binds the server, and gives the address that peers dial."""
    host = check_port(settings.bind_host, settings.bind_port, "--bind-host and --bind-port")
    if host.is_unspecified and settings.advertise_host is None:
        raise StartupError(f"With --bind-host {host}, give --advertise-host: the address that peers dial.")
    address = join_address(str(host), settings.bind_port)
    if settings.cluster_secret is not None:
        identity = tls_identity(settings.cluster_secret)
        credentials = grpc.ssl_server_credentials(
            [(identity.key, identity.certificate)], identity.authority, require_client_auth=True
        )
        port = server.add_secure_port(address, credentials)
    elif host.is_loopback:
        port = server.add_insecure_port(address)
    else:
        raise StartupError(f"Listening on {host} needs --cluster-secret, or anyone could call this service.")
    return join_address(settings.advertise_host or str(host), port)
