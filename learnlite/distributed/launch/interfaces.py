"""Point gloo at a network interface that the other nodes can reach.

Left to itself, gloo offers them the address of this host's name, which Debian and Ubuntu map to 127.0.1.1.
"""

import os
import socket
import struct
import sys
from contextlib import suppress

import torch.distributed as dist

SIOCGIFADDR = 0x8915


def choose_interface(store: dist.Store, rank: int, size: int, first_host: str | None) -> None:
    """Set GLOO_SOCKET_IFNAME if gloo needs it. `first_host` is rank 0's. All ranks call this together."""
    own = _address_towards(first_host) if first_host else ""
    store.set(f"learnlite/address/{rank}", own)
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux" or not _name_is_loopback():
        return
    if not own:  # this is rank 0's host, so the way to another node is the one that counts
        others = (store.get(f"learnlite/address/{other}").decode() for other in reversed(range(size)))
        if elsewhere := next(filter(None, others), None):
            own = _address_towards(elsewhere)
    if own and (interface := _interface_of(own)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _name_is_loopback() -> bool:
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:  # gloo then falls back on loopback
        return True


def _address_towards(host: str) -> str:
    """This host's address on the way to `host`; empty if that way is loopback, or there is none."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # picks a route, and sends nothing
        address: str = probe.getsockname()[0]
        return "" if address.startswith("127.") else address
    return ""


def _interface_of(address: str) -> str | None:
    import fcntl  # Windows has none

    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                if fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == socket.inet_aton(
                    address
                ):
                    return name
    return None
