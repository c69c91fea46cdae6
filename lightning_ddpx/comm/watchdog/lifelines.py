"""A ring of idle TCP connections, which tells of a rank's death whatever the others are doing.

The kernel closes a dead process's sockets, and answers keepalives for a living one, even if that is stopped or holds
the GIL. So only death, or the loss of the whole host, breaks a line. Both neighbours pass the news on round the ring.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache

from lightning_ddpx.comm import network
from lightning_ddpx.comm.addresses import Meeting
from lightning_ddpx.comm.transports.base import POLL_SECONDS

_NEWS = struct.Struct("!i")  # a rank that is gone, or a goodbye
_GOODBYE = -1
_SECRET_BYTES = 16
_CONNECT_SECONDS = 20.0
_SILENT_SECONDS = 12.5  # until a run says otherwise
_LEAST_SILENT_SECONDS = 3.0  # keepalives are a second apart, and one may be lost
_RINGS: "weakref.WeakSet[Lifelines]" = weakref.WeakSet()


def silence_within(grace_period: float) -> float:
    """How long a host may give no sign. The other half of the grace period is left for winding up."""
    return max(grace_period / 2, _LEAST_SILENT_SECONDS)


class Lifelines:
    """All ranks make it together. Its thread, which never uses the store, also calls `tick` a few times a second."""

    def __init__(self, meeting: Meeting, address: str) -> None:
        self.gone: frozenset[int] = frozenset()
        self.farewell: tuple[int, float] | None = None  # the first neighbour to say goodbye, and when
        self._silent_seconds = _SILENT_SECONDS
        self._previous, following = (meeting.rank - 1) % meeting.size, (meeting.rank + 1) % meeting.size
        self._lines: dict[socket.socket, int] = {}  # with the rank at the other end
        self._callers: list[socket.socket] = []  # who have yet to give the secret
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self._listener = network.listen(address)
        self._listener.setblocking(False)
        self._is_closed = False
        self._lock = threading.RLock()  # a group can be freed, and so this closed, in any thread
        _keep_from_children()
        _RINGS.add(self)

        mine = (address, self._listener.getsockname()[1]), self._secret
        endpoint, secret = meeting.share("lifeline", mine, [meeting.rank, following])[following]
        line = socket.socket(network.family_of(endpoint[0]))
        try:
            line.settimeout(_CONNECT_SECONDS)
            line.connect(endpoint)
            line.sendall(secret)
            self._add(line, following)
        except OSError:
            line.close()
            self.gone = frozenset([following])

    def watch(self, tick: Callable[[], None]) -> None:
        threading.Thread(target=self._watch, args=[tick], name="ddpx-lifelines", daemon=True).start()

    def allow_silence(self, seconds: float) -> None:
        """For `tick`."""
        if seconds != self._silent_seconds:
            self._silent_seconds = seconds
            with self._lock:
                for line in self._lines:
                    _keep_alive(line, seconds)

    def close(self) -> None:
        """The neighbours do not take this for a death."""
        with self._lock:
            self._meet_previous()
            self._send(_GOODBYE)
            self.drop()

    def drop(self) -> None:
        self._is_closed = True
        for one in (self._listener, *self._callers, *self._lines):
            one.close()
        self._callers, self._lines = [], {}

    def forget_in_child(self) -> None:
        self._lock = threading.RLock()  # the thread that may hold it was not copied
        self.drop()

    def _watch(self, tick: Callable[[], None]) -> None:
        tick_at = 0.0
        while not self._is_closed:
            with self._lock:
                self._meet_previous()
                for line in list(self._lines):
                    self._read(line)
                waiting = select.poll()
                for one in (self._listener, *self._callers, *self._lines):
                    if one.fileno() >= 0:
                        waiting.register(one, select.POLLIN)
            waiting.poll(1000 * POLL_SECONDS)
            if not self._is_closed and time.monotonic() >= tick_at:
                tick_at = time.monotonic() + POLL_SECONDS / 2
                tick()

    def _meet_previous(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._callers.append(self._listener.accept()[0])
        for caller in list(self._callers):
            if (said := _receive(caller, _SECRET_BYTES)) is None:
                continue
            self._callers.remove(caller)
            if secrets.compare_digest(said, self._secret):
                self._listener.close()
                self._add(caller, self._previous)
                for rank in self.gone:
                    self._send(rank)
            else:
                caller.close()

    def _add(self, line: socket.socket, rank: int) -> None:
        self._lines[line] = rank
        line.setblocking(False)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _keep_alive(line, self._silent_seconds)

    def _read(self, line: socket.socket) -> None:
        while line in self._lines and (data := _receive(line, _NEWS.size)) is not None:
            news = _NEWS.unpack(data)[0] if len(data) == _NEWS.size else self._lines[line]
            if news == _GOODBYE:
                self.farewell = self.farewell or (self._lines[line], time.monotonic())
            if news in (_GOODBYE, self._lines[line]):
                del self._lines[line]
                line.close()
            if news != _GOODBYE and news not in self.gone:
                self.gone |= {news}
                self._send(news)

    def _send(self, news: int) -> None:
        for line, rank in self._lines.items():
            if rank != news:
                with contextlib.suppress(OSError):  # reading will show it
                    line.send(_NEWS.pack(news))


def _receive(line: socket.socket, size: int) -> bytes | None:
    """None if nothing has come, and too few bytes if the line is broken. Messages are too short to be split."""
    try:
        line.setblocking(False)
        return line.recv(size)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _keep_alive(line: socket.socket, silent_seconds: float) -> None:
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_KEEPIDLE": 1,
        "TCP_KEEPINTVL": 1,
        "TCP_KEEPCNT": min(round(silent_seconds), 127),
        "TCP_USER_TIMEOUT": min(round(1000 * silent_seconds), 2**31 - 1),  # where it exists, it overrides the count
    }
    for name, value in options.items():
        if hasattr(socket, name):
            with contextlib.suppress(OSError):  # a sandbox may refuse
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@cache
def _keep_from_children() -> None:
    """A forked child's copy of a line would keep it open after the rank has died."""

    def forget_all() -> None:
        for ring in _RINGS:
            ring.forget_in_child()

    os.register_at_fork(after_in_child=forget_all)
