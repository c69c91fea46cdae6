"""Carries the control plane's messages, of any length, from every rank to every other."""

from collections.abc import Callable
from itertools import accumulate, pairwise

from lightning_ddpx.comm.transports.base import from_bytes
from lightning_ddpx.comm.transports.c10d import GlooTransport
from lightning_ddpx.comm.transports.mesh import MESSAGE_BYTES, Mesh

_SLOT_BYTES = 256
_LENGTH_BYTES = 8
_HEAD_BYTES = _SLOT_BYTES - _LENGTH_BYTES
_TOO_LONG = b"."  # no pickle is this short


class GlooLink:
    """The usual short messages take a single hop. The rest of a longer one takes a second."""

    def __init__(self, transport: GlooTransport) -> None:
        self._transport = transport

    def start(self, message: bytes) -> Callable[[], list[bytes]]:
        slot = len(message).to_bytes(_LENGTH_BYTES, "little") + message[:_HEAD_BYTES].ljust(_HEAD_BYTES)
        receive_slots = self._start_gather(slot, [_SLOT_BYTES] * self._transport.size)

        def receive() -> list[bytes]:
            slots = receive_slots()
            lengths = [int.from_bytes(slot[:_LENGTH_BYTES], "little") for slot in slots]
            heads = [slot[_LENGTH_BYTES:][:length] for slot, length in zip(slots, lengths, strict=True)]
            if max(lengths) <= _HEAD_BYTES:
                return heads
            tails = self._start_gather(message[_HEAD_BYTES:], [max(length - _HEAD_BYTES, 0) for length in lengths])()
            return [head + tail for head, tail in zip(heads, tails, strict=True)]

        return receive

    def _start_gather(self, data: bytes, sizes: list[int]) -> Callable[[], list[bytes]]:
        """As an all-to-all, which takes one hop where gloo's all-gather goes round a ring."""
        copies = from_bytes(data * len(sizes))
        result, wait = self._transport.start_all_to_all(copies, [[size] * len(sizes) for size in sizes])

        def receive() -> list[bytes]:
            wait()
            everyones = result.numpy().tobytes()
            return [everyones[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]

        return receive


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
