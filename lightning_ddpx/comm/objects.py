"""Sending Python objects, which may hold tensors, between ranks."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.comm.calls import Answers, Call
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transports.base import from_bytes

_INLINE_BYTES = 4096


def dumps(value: Any) -> bytes:
    """Pickle with tensors on the CPU, and without the rest of a storage that a tensor is only a slice of."""
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def broadcast_bytes(team: Team, call: Call[Any], data: bytes, source: int) -> bytes:
    """The `data` of rank `source`. A little travels in its message, and more on the data plane."""
    announced: bytes | int | None = None
    if team.rank == source:
        announced = data if len(data) <= _INLINE_BYTES else len(data)
    return receive_bytes(team, team.exchange(call, announced, f"from rank {source}"), data)


def receive_bytes(team: Team, answers: Answers[Any], data: bytes = b"") -> bytes:
    """Finish an announced broadcast, of which only the source has `data`."""
    sources = [(rank, announced) for rank, announced in answers.facts.items() if announced is not None]
    if not sources:
        raise RankError(f"A broadcast {answers.detail}: that rank is idle in this step, and so has not made the call.")
    ((source, announced),) = sources
    if isinstance(announced, bytes):
        return announced
    received = bytearray(data) if team.rank == source else bytearray(announced)
    team.transport(torch.device("cpu")).broadcast(torch.frombuffer(received, dtype=torch.uint8), source)
    return bytes(received)


def gather_bytes(team: Team, call: Call[int], data: bytes) -> dict[int, bytes]:
    """The data of each rank that counts in `call`, on every rank. Only its length travels in a message."""
    sizes = team.exchange(call, len(data)).facts
    if not any(sizes.values()):
        return dict.fromkeys(sizes, b"")
    mine = from_bytes(data if team.rank in sizes else b"")
    everyones = team.transport(mine.device).gather(mine, [sizes.get(rank, 0) for rank in range(team.size)])
    parts = everyones.split(list(sizes.values()))
    return {rank: part.numpy().tobytes() for rank, part in zip(sizes, parts, strict=True)}


def collect_bytes(team: Team, call: Call[Any], data: bytes) -> list[bytes]:
    """Every rank's data on rank 0, and an empty list on the others."""
    return receive_collected(team, team.exchange(call, len(data)), data)


def receive_collected(team: Team, answers: Answers[int], data: bytes = b"") -> list[bytes]:
    """Finish an announced collection. A rank that stands in has no data."""
    sizes = [answers.facts.get(rank, 0) for rank in range(team.size)]
    counts = [[size] + [0] * (team.size - 1) for size in sizes]
    received = team.transport(torch.device("cpu")).all_to_all(from_bytes(data), counts)
    return [part.numpy().tobytes() for part in received.split(sizes)] if team.rank == 0 else []


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_sparse and not value.is_cpu:
            return value.cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if type(value) is Tensor and value.layout == torch.strided:
            return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented
