"""The data plane of a process that works alone, so that code for several ranks runs unchanged on one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_ddpx.comm.transports.base import FlatBuffer, Op, Wait


class LocalTransport:
    """Nothing moves. It has the name of the backend that other ranks on this host would be reached by."""

    def __init__(self, device: torch.device, backend: str) -> None:
        self.name = backend if backend != "auto" else "nccl" if device.type == "cuda" else "shm"
        self.shares_memory = self.name == "shm"
        self.shares_queue = False

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        return rows

    def reduce(self, tensor: Tensor, op: Op) -> None:
        pass

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        return rows

    def all_to_all(self, rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        return rows

    def broadcast(self, tensor: Tensor, source: int) -> None:
        pass

    def start_gather(self, parts: Sequence[Tensor]) -> Wait:
        return lambda: None

    def barrier(self) -> None:
        pass

    def share_memory(self, nbytes: int) -> list[Tensor]:
        return [torch.zeros(nbytes, dtype=torch.uint8, device="cpu")]

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> FlatBuffer:
        return FlatBuffer(numel, dtype, device)

    def start_average(self, buffers: Sequence[FlatBuffer], background: bool) -> Wait:
        return lambda: None
