"""Sending Python objects, which may hold tensors, between ranks."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team

_INLINE_BYTES = 4096


def dumps(value: Any) -> bytes:
    """Pickle with tensors on the CPU, and without the rest of a storage that a tensor is only a slice of."""
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def broadcast_bytes(team: Team, call: str, data: bytes, source: int) -> bytes:
    mine = None if team.rank != source else data if len(data) <= _INLINE_BYTES else len(data)
    return receive_bytes(team, call, team.exchange(call, mine, f"from rank {source}"), data)


def receive_bytes(team: Team, call: str, facts: list[Any], data: bytes = b"") -> bytes:
    """Finish an announced broadcast, of which only the source has `data`."""
    if (source := next((rank for rank, fact in enumerate(facts) if fact is not None), None)) is None:
        raise RankError(f"{call}: the rank that should send has no batch in this step, and so has not made the call.")
    announced = facts[source]
    if isinstance(announced, bytes):
        return announced
    received = bytearray(data) if team.rank == source else bytearray(announced)
    team.transport(torch.device("cpu")).broadcast(torch.frombuffer(received, dtype=torch.uint8), source)
    return bytes(received)


def collect_bytes(team: Team, call: str, data: bytes) -> list[bytes]:
    """Every rank's data on rank 0, and an empty list on the others."""
    sizes = team.exchange(call, len(data))
    mine = torch.frombuffer(bytearray(data + b"."), dtype=torch.uint8)[:-1]  # frombuffer refuses empty input
    counts = [[size] + [0] * (team.size - 1) for size in sizes]
    received = team.transport(mine.device).all_to_all(mine, counts)
    return [part.numpy().tobytes() for part in received.split(sizes)] if team.rank == 0 else []


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_sparse and not value.is_cpu:
            return value.cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if type(value) is Tensor and value.layout == torch.strided:
            return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented
