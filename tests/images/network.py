"""A network of namespaces. One, with no way out, routes among the others, and has all the nftables rules."""

import contextlib
import ctypes
import itertools
import json
import os
import subprocess
from pathlib import Path

from tests.images.building import run

ROUTER = "10.244.0.1"

_NET = 0x40000000  # CLONE_NEWNET
_LIBC = ctypes.CDLL(None, use_errno=True)
_TABLE = """
table ip pods {
    set dropped { type ipv4_addr . ipv4_addr . inet_service; flags dynamic; }
    chain services {}
    chain from_pods { type nat hook prerouting priority -100; jump services; }
    chain from_router { type nat hook output priority -100; jump services; }
    chain refuse { add @dropped { ip saddr . ip daddr . tcp dport }; drop; }
    chain Egress { type filter hook forward priority 0; }
    chain Ingress { type filter hook forward priority 1; }
}
"""


class Link(contextlib.ExitStack):
    """A network namespace, which lasts as long as a process that waits in it. `enter` begins a command there."""

    def __init__(self):
        super().__init__()
        command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline(), "Making a network namespace needs root."
        self.pid, self.path = holder.pid, f"/proc/{holder.pid}/ns/net"
        self.enter = ["nsenter", f"--net={self.path}"]


def _join(namespace):
    if _LIBC.setns(namespace.fileno(), _NET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Network(contextlib.ExitStack):
    """While it is open, this thread is in the router's namespace, with the threads and processes that it starts."""

    def __enter__(self):
        self._router = self.enter_context(Link())
        self.callback(_join, self.enter_context(open("/proc/thread-self/ns/net")))
        _join(self.enter_context(open(self._router.path)))
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")  # each namespace has its own
        self._run("ip", "-batch", "-", input=f"address add {ROUTER} dev lo\nroute add 10.96.0.0/16 dev lo src {ROUTER}")
        self._run("nft", "--file", "-", input=_TABLE)
        self.addresses = (f"10.244.{high}.{low}" for high, low in itertools.product(range(1, 256), range(1, 255)))
        self._chains = {}
        return self

    def attach(self, address):
        link = self.enter_context(Link())
        name = f"pod{link.pid}"
        outer = f"link add name {name} up type veth peer name eth0 netns {link.pid}\naddress add {ROUTER} dev {name}"
        self._run("ip", "-batch", "-", input=f"{outer}\nroute add {address} dev {name}")
        inner = f"address add {address} dev eth0\nlink set eth0 up\nroute add default via {ROUTER} dev eth0 onlink"
        run(*link.enter, "ip", "-batch", "-", input=inner)
        return link

    def set_rules(self, **chains):
        """Replaces the rules of these chains, all at once."""
        if chains != self._chains:
            lines = [f"flush chain ip pods {chain}" for chain in chains]
            lines += [f"add rule ip pods {chain} {rule}" for chain, rules in chains.items() for rule in rules]
            self._run("nft", "--file", "-", input="\n".join([*lines, ""]))
            self._chains = chains

    def dropped(self):
        """The source, destination and port of each connection that has been refused."""
        listing = json.loads(self._run("nft", "--json", "list", "set", "ip", "pods", "dropped"))
        return {tuple(each["concat"]) for each in listing["nftables"][-1]["set"].get("elem", [])}

    def _run(self, *command, **options):
        return run(*self._router.enter, *command, **options)


def forward(address, port, targets):
    """The rule that passes each new connection to the next of `targets`, each an address and a port."""
    turns = ", ".join(f"{turn} : {to} . {number}" for turn, (to, number) in enumerate(targets))
    return f"ip daddr {address} tcp dport {port} dnat to numgen inc mod {len(targets)} map {{ {turns} }}"
