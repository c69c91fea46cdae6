"""Sending Python objects, which may hold tensors, between ranks."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.comm.team import Team

_INLINE_BYTES = 4096


def dumps(value: Any) -> bytes:
    """Pickle with tensors on the CPU, and without the rest of a storage that a tensor is only a slice of."""
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def broadcast_bytes(team: Team, call: str, data: bytes, source: int) -> bytes:
    mine = None if team.rank != source else data if len(data) <= _INLINE_BYTES else len(data)
    announced = team.exchange(call, mine, f"from rank {source}")[source]
    if isinstance(announced, bytes):
        return announced
    received = bytearray(data) if team.rank == source else bytearray(announced)
    team.transport(torch.device("cpu")).broadcast(torch.frombuffer(received, dtype=torch.uint8), source)
    return bytes(received)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided:
            return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented
