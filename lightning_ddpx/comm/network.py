"""What a Linux host can find out about its own network. Addresses are numeric strings."""

import contextlib
import ctypes
import ipaddress
import os
import selectors
import socket
import time
from collections.abc import Iterable
from pathlib import Path

Endpoint = tuple[str, int]  # an address and a port

_IFF_UP = 1
_ADDRESS_BYTES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}  # within a `struct sockaddr`


class _InterfaceAddress(ctypes.Structure):
    """The first fields of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.POINTER(ctypes.c_ushort)),  # which begins with its family
    )


def host_identity() -> str:
    """The same for processes that share a loopback interface. Two hosts may have one name, and one host two."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{Path('/proc/self/ns/net').readlink()}"
    except OSError:
        return socket.gethostname()


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up. Given an interface's name, gloo binds to the first."""
    libc, head = ctypes.CDLL(None), ctypes.c_void_p()
    found: dict[str, list[str]] = {}
    if libc.getifaddrs(ctypes.byref(head)):  # a sandbox may refuse
        return found
    pointer = head.value
    while pointer:
        entry = _InterfaceAddress.from_address(pointer)
        if entry.flags & _IFF_UP and entry.address and (span := _ADDRESS_BYTES.get(entry.address[0])):
            packed = ctypes.string_at(entry.address, span.stop)[span]
            found.setdefault(os.fsdecode(entry.name), []).append(socket.inet_ntop(entry.address[0], packed))
        pointer = entry.next
    libc.freeifaddrs(head)
    return found


def host_name_address() -> str | None:
    """The one that gloo binds to by default."""
    for address in resolve(socket.gethostname()):
        with contextlib.suppress(OSError), listen(address):
            return address
    return None


def resolve(name: str) -> list[str]:
    try:
        return [str(endpoint[0]) for *_, endpoint in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def routes_to(addresses: Iterable[str]) -> list[str]:
    """This host's end of the route to each address that has one."""
    found = []
    for address in addresses:
        with contextlib.suppress(OSError), socket.socket(family_of(address), socket.SOCK_DGRAM) as unused:
            unused.connect((address, 1))  # sends nothing
            found.append(unused.getsockname()[0])
    return found


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_external(address: str) -> bool:
    """Whether another host could use it. A link-local address of IPv6 would need that host's name for the link."""
    parsed = ipaddress.ip_address(address)
    return not parsed.is_loopback and not (parsed.version == 6 and parsed.is_link_local)


def listen(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=family_of(address), backlog=128)


def try_to_reach(endpoints: Iterable[Endpoint], seconds: float) -> dict[Endpoint, str]:
    """Connects to all at once, and returns the reason for each failure."""
    failures = {}
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as sockets, selectors.DefaultSelector() as pending:
        for endpoint in endpoints:
            try:
                caller = sockets.enter_context(socket.socket(family_of(endpoint[0])))
                caller.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    caller.connect(endpoint)
                pending.register(caller, selectors.EVENT_WRITE, (caller, endpoint))
            except OSError as error:
                failures[endpoint] = error.strerror or str(error)
        while pending.get_map() and (ready := pending.select(deadline - time.monotonic())):
            for caller, endpoint in (key.data for key, _ in ready):
                pending.unregister(caller)
                if code := caller.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    failures[endpoint] = os.strerror(code)
        return failures | {key.data[1]: f"no answer in {seconds:g} s" for key in pending.get_map().values()}
