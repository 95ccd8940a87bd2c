"""Work with the addresses of nodes. None of this needs the machine's own name to resolve."""

import ipaddress
import re
import socket
from contextlib import suppress
from typing import NamedTuple

from resil.core import UsageError
from resil.core.distributed import address_facing


class Endpoint(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int) -> "Endpoint":
        parts = re.fullmatch(r"(?:\[([\w:.%-]+)\]|([\w.-]+))(?::(\d{1,5}))?", text.strip())
        if not parts or int(parts[3] or 0) > 65535:
            shown = "one with a login in it" if "@" in text else repr(text[:100])
            raise UsageError(f"an endpoint is HOST:PORT or [IPV6]:PORT, not {shown}")
        return cls(parts[1] or parts[2], int(parts[3] or default_port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def metrics_endpoint(text: str) -> Endpoint:
    with suppress(UsageError):
        endpoint = Endpoint.parse(f"127.0.0.1:{text}" if str(text).isdecimal() else text, 0)
        if endpoint.port:
            return endpoint
    raise UsageError(f"--metrics-port takes a port or HOST:PORT, as in 0.0.0.0:9400, not {text!r}")


def is_loopback(host: str) -> bool:
    """Judge the host as it is written. A name that resolves to loopback here may not elsewhere."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_this_machine(host: str) -> bool:
    if host == socket.gethostname():
        return True
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


def facing(endpoint: Endpoint) -> str:
    """Return the address from which this machine reaches the endpoint."""
    if is_loopback(endpoint.host):
        return numeric(endpoint.host)
    ours = address_facing(*endpoint) or socket.gethostname()
    return endpoint.host if is_loopback(ours) else ours  # Debian gives its own name such a one.


def numeric(loopback: str) -> str:
    return "127.0.0.1" if loopback == "localhost" else loopback
