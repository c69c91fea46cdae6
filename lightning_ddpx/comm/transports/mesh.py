"""Unix sockets between every pair of ranks on one host.

They carry small messages and file descriptors, serve as the barrier of the shared-memory path (a system call orders
memory on every architecture, which a spin on a flag does not), and report a dead peer at once, by end-of-file.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import time
import weakref
from collections.abc import Callable, Sequence

from lightning_ddpx.comm.transports.base import POLL_SECONDS, Watcher, has_cores_for

MESSAGE_BYTES = 16384
# Waking a sleeping process costs tens of microseconds, about as much as a whole exchange.
SPIN_SECONDS = 300e-6

_HELLO = struct.Struct("16sII")  # secret, rank, lane
_OK = b"."  # goes with a descriptor, or stands for none. Any other message in its place tells of an error


class Mesh:
    """One rank's connections. Every rank must make the same calls in the same order."""

    def __init__(self, rank: int, peers: dict[int, socket.socket], watcher: Watcher) -> None:
        self.rank = rank
        self.size = len(peers) + 1
        self.watcher = watcher
        self.may_spin = has_cores_for(self.size)
        self._peers = dict(sorted(peers.items()))
        for peer in peers.values():
            peer.setblocking(True)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(POLL_SECONDS * 1e6)))
        _MESHES.add(self)

    def share(self, message: bytes = b".") -> list[bytes]:
        """Every rank's message, in rank order. Also a barrier."""
        self.send(message)
        return self.receive(message)

    def receive(self, mine: bytes) -> list[bytes]:
        """What each rank has sent, in rank order."""
        messages = [mine] * self.size
        for rank in self._peers:
            messages[rank] = self._receive(rank, with_file=False)[0]
        return messages

    def send(self, message: bytes = b".") -> None:
        for peer in self._peers.values():
            try:  # noqa: SIM105, since `suppress` costs time in every round
                peer.send(message, socket.MSG_NOSIGNAL)
            except ConnectionError:
                pass  # the receive that follows reports a peer that has gone, after what it had sent is read

    def trade_files(self, mine: int | None, use: Callable[[int, int], None]) -> None:
        """Pass `mine` to every peer, and call `use(rank, file)` with the descriptor that each passes, if any.

        Linux caps the descriptors that a user has in flight at `ulimit -n`. A rank takes one message for each that it
        sends, so there are never more in flight than ranks.
        """
        errors: list[Exception] = []  # they wait for the end, since the peers wait for this rank's turns
        for step in range(1, self.size):
            source = (self.rank - step) % self.size
            try:
                self._send_file((self.rank + step) % self.size, mine)
            except OSError as error:
                errors.append(error)
            message, files = self._receive(source, with_file=True)
            try:
                if message != _OK:
                    raise RuntimeError(message.decode())
                for file in files:
                    use(source, file)
            except (OSError, RuntimeError) as error:
                errors.append(error)
            finally:
                for file in files:
                    os.close(file)
        if errors:
            raise errors[0]

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()

    def _send_file(self, rank: int, file: int | None) -> None:
        peer = self._peers[rank]
        try:
            socket.send_fds(peer, [_OK], [] if file is None else [file])
        except ConnectionError:
            pass  # as in `send`
        except OSError as error:
            with contextlib.suppress(ConnectionError):
                peer.send(f"rank {self.rank} could not pass a descriptor: {error}".encode(), socket.MSG_NOSIGNAL)
            raise

    def _receive(self, rank: int, with_file: bool) -> tuple[bytes, Sequence[int]]:
        peer, start = self._peers[rank], time.perf_counter()
        flags = socket.MSG_DONTWAIT if self.may_spin and not with_file else 0
        files: Sequence[int] = ()
        while True:
            try:
                if with_file:
                    message, files, status, _ = socket.recv_fds(peer, MESSAGE_BYTES, 1)
                    if status & socket.MSG_CTRUNC:
                        message = f"Rank {self.rank} cannot open another file. Raise `ulimit -n`.".encode()
                else:
                    message = peer.recv(MESSAGE_BYTES, flags)
            except BlockingIOError:
                seconds = time.perf_counter() - start
                if not flags:
                    self.watcher.waited(seconds)
                elif seconds > SPIN_SECONDS:
                    flags = 0
                else:
                    os.sched_yield()
                continue
            except OSError:
                message = b""
            if not message:
                break
            return message, files
        return self.watcher.lost(rank)


class Door:
    """The listening socket through which higher ranks connect, open only while a job starts.

    Its name is abstract, so no file is left behind. Anyone on the host can see such a name, so a connection is kept
    only if it comes from this user and brings the secret that the ranks shared through their process group.
    """

    def __init__(self, backlog: int) -> None:
        self.address = b"\0lightning_ddpx." + secrets.token_hex(16).encode()
        self.secret = secrets.token_bytes(16)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(self.address)
        self._listener.listen(backlog + 64)
        self._listener.setblocking(False)

    def admit(self) -> dict[tuple[int, int], socket.socket]:
        """The connections that are waiting, by rank and lane. Closes the door."""
        admitted = {}
        with self._listener, contextlib.suppress(BlockingIOError):
            while True:
                peer, _ = self._listener.accept()
                peer.setblocking(False)
                try:
                    secret, rank, lane = _HELLO.unpack(peer.recv(_HELLO.size))
                except (OSError, struct.error):
                    secret, rank, lane = b"", 0, 0
                if _is_this_user(peer) and hmac.compare_digest(secret, self.secret):
                    admitted[rank, lane] = peer
                else:
                    peer.close()
        return admitted

    def close(self) -> None:
        self._listener.close()


def knock(address: bytes, secret: bytes, rank: int, lane: int) -> socket.socket:
    """Connect to another rank's door. Success is what "on the same host" means."""
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        peer.setblocking(False)
        peer.connect(address)
        if not _is_this_user(peer):
            raise PermissionError("another rank runs as a different user")
        peer.send(_HELLO.pack(secret, rank, lane))
    except OSError:
        peer.close()
        raise
    return peer


def _is_this_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()


def _close_in_child() -> None:
    # A loader worker that kept these sockets open would hide its rank's death from the others.
    for mesh in _MESHES:
        mesh.close()


_MESHES: "weakref.WeakSet[Mesh]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
