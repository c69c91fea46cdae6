"""What a data plane offers. Ranks have already agreed, on the control plane, on every call and its sizes."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Literal, NoReturn, Protocol

import torch
from torch import Tensor

Op = Literal["sum", "min", "max", "product"]
Wait = Callable[[], None]

POLL_SECONDS = 0.25
COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}


class Watcher(Protocol):
    """Decides what a long wait or a lost peer means."""

    def waited(self, seconds: float) -> None: ...

    def lost(self, rank: int | None) -> NoReturn: ...


class Link(Protocol):
    def start(self, message: bytes) -> Callable[[], list[bytes]]:
        """Send a message to every rank. The result waits for all ranks' messages, and returns them in rank order."""


class FlatBuffer:
    """A flat tensor that a transport can average in place."""

    def __init__(self, numel: int, dtype: torch.dtype, device: torch.device) -> None:
        self.numel, self.dtype, self.device = numel, dtype, device
        # If set, the next average need only reach each span's owner. Spans are (start, stop, rank), and None is all.
        self.owners: tuple[tuple[int, int, int | None], ...] | None = None
        self.renew()

    def renew(self) -> None:
        """Move to fresh, zeroed memory and leave the old to whoever still uses it. Other ranks need not follow."""
        self.tensor = torch.zeros(self.numel, dtype=self.dtype, device=self.device)


class LentBuffer(FlatBuffer):
    """Has no memory of its own: `tensor` is set for the length of one average. Every transport takes it."""

    def renew(self) -> None:
        self.tensor = torch.empty(0, dtype=self.dtype, device=self.device)


class Transport(Protocol):
    """Tensors are contiguous, and on one device per call."""

    name: str
    shares_memory: bool  # if so, the ranks' own cores do the averaging
    shares_queue: bool  # with the user's own collectives, so that every rank must launch all in one order

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Every rank's rows, concatenated."""

    def reduce(self, tensor: Tensor, op: Op) -> None:
        """Combine in place, with the same bits on every rank."""

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """This rank's share of the sum of all ranks' `rows`."""

    def all_to_all(self, rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        """The rows sent to this rank, in rank order. Rank s sends `counts[s][d]` rows to rank d, in rank order too."""

    def broadcast(self, tensor: Tensor, source: int) -> None: ...

    def start_gather(self, parts: Sequence[Tensor]) -> Wait:
        """Fill each rank's flat part on all others. It may stay in flight while other calls are made."""

    def barrier(self) -> None:
        """Only where memory is shared. What any rank wrote before it, all see after it."""

    def share_memory(self, nbytes: int) -> list[Tensor]:
        """For each rank, new bytes that all ranks see. Pages that are never touched cost nothing."""

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> FlatBuffer: ...

    def start_average(self, buffers: Sequence[FlatBuffer], background: bool) -> Wait:
        """Average each buffer over the ranks. Without `background`, the work may be done before this returns."""


def wait_for_each(waits: Sequence[Wait]) -> Wait:
    def wait_for_all() -> None:
        for wait in waits:
            wait()

    return wait_for_all


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat byte view, so that moving data works for every dtype."""
    if tensor.dtype == torch.uint8 and tensor.stride() == (1,):  # as every control message is
        return tensor
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def from_bytes(data: bytes) -> Tensor:
    if not data:  # `frombuffer` refuses that
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def bytes_in_row(rows: Tensor) -> int:
    return math.prod(rows.shape[1:]) * rows.element_size()


def has_cores_for(ranks: int) -> bool:
    """Only then may a wait begin by spinning."""
    return hasattr(os, "sched_getaffinity") and ranks <= len(os.sched_getaffinity(0))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def combine_into(result: Tensor, terms: Sequence[Tensor], op: Op, divisor: int = 1) -> None:
    """Term by term, which gives the same bits on any processor. The first term may be overwritten, or be `result`."""
    total, *rest = terms
    if total.dtype in (torch.float16, torch.bfloat16):  # it would round at each term, and could overflow
        total = total.float()
    for term in rest:
        COMBINE[op](total, term, out=total)
    if divisor != 1:
        total.div_(divisor)
    if total is not result:
        result.copy_(total)
