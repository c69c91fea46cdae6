"""Carries the control plane's messages, of any length, from every rank to every other."""

import hashlib
import math
from collections.abc import Callable
from itertools import accumulate, pairwise

from lightning_ddpx.comm.transports.gloo import GlooTransport
from lightning_ddpx.comm.transports.mesh import MESSAGE_BYTES, Mesh

DIRECT_RANKS = 16  # up to here, each rank sends its message straight to every other
_LENGTH_BYTES = 8
_DIGEST_BYTES = 16
_DIFFERENT = bytes(_DIGEST_BYTES)
_TOO_LONG = b"."  # no pickle is this short


class GlooLink:
    """The usual short messages take a single hop. The rest of a longer one takes a second."""

    def __init__(self, transport: GlooTransport) -> None:
        self._transport = transport
        self._slot_bytes = 1024 if transport.size <= DIRECT_RANKS else 256  # either fits in one packet

    def start(self, message: bytes) -> Callable[[], list[bytes]]:
        room = self._slot_bytes - _LENGTH_BYTES
        slot = len(message).to_bytes(_LENGTH_BYTES, "little") + message[:room].ljust(room)
        receive_slots = self._transport.start_sharing(slot)

        def receive() -> list[bytes]:
            slots = _cut(receive_slots(), [len(slot)] * self._transport.size)
            lengths = [int.from_bytes(slot[:_LENGTH_BYTES], "little") for slot in slots]
            heads = [slot[_LENGTH_BYTES:][:length] for slot, length in zip(slots, lengths, strict=True)]
            if max(lengths) <= room:
                return heads
            sizes = [max(length - room, 0) for length in lengths]
            tails = _cut(self._transport.start_sharing(message[room:], sizes)(), sizes)
            return [head + tail for head, tail in zip(heads, tails, strict=True)]

        return receive


class GridLink:
    """For many ranks, whose messages are mostly the same. Only if they are not do the messages themselves travel.

    The ranks stand in a grid. Each compares a digest with its column, and tells its row of the result. Every row has a
    rank of every column, so all come to know whether all agree, with about 2 * sqrt(ranks) small messages each.
    """

    def __init__(self, column: GlooTransport, row: GlooTransport, everyone: GlooLink, size: int) -> None:
        self._column, self._row, self._everyone, self._size = column, row, everyone, size

    def start(self, message: bytes) -> Callable[[], list[bytes]]:
        digest = hashlib.blake2b(message, digest_size=_DIGEST_BYTES).digest()
        from_row: list[Callable[[], bytes]] = []

        def tell_row(digests: bytes) -> None:
            from_row.append(self._row.start_sharing(digest if digests == digest * self._column.size else _DIFFERENT))

        from_column = self._column.start_sharing(digest, then=tell_row)

        def receive() -> list[bytes]:
            from_column()
            if from_row.pop()() == digest * self._row.size:
                return [message] * self._size
            return self._everyone.start(message)()

        return receive


def place_in_grid(rank: int, size: int) -> tuple[range, range]:
    """The ranks of this one's column and row. The last row also takes those that would not fill another."""
    width = math.isqrt(size)
    last_start = (size // width - 1) * width
    start = min(rank - rank % width, last_start)
    return range(rank % width, size, width), range(start, size if start == last_start else start + width)


def _cut(data: bytes, sizes: list[int]) -> list[bytes]:
    return [data[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]


class MeshLink:
    """Over the sockets of one host. If any rank's message is too long for them, all send theirs over gloo."""

    def __init__(self, mesh: Mesh, gloo: GlooLink) -> None:
        self._mesh, self._gloo = mesh, gloo

    def start(self, message: bytes) -> Callable[[], list[bytes]]:
        sent = message if len(message) <= MESSAGE_BYTES else _TOO_LONG
        self._mesh.send(sent)

        def receive() -> list[bytes]:
            messages = self._mesh.receive(sent)
            return self._gloo.start(message)() if _TOO_LONG in messages else messages

        return receive
