"""Collectives that check their arguments across ranks. Gradients are `gather.py`'s business."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transport import Op

_BROADCAST_BYTES = 32 * 1024 * 1024


class Spec(NamedTuple):
    """What a rank says about its tensor."""

    shape: tuple[int, ...]
    dtype: str
    device: str
    counts: bool = True  # not so on a filler
    needs_grad: bool = False
    extra: Any = None
    problem: str | None = None

    def new(self, shape: Sequence[int], fill: float = 0) -> Tensor:
        return torch.full(tuple(shape), fill, dtype=getattr(torch, self.dtype), device=self.device)


@dataclass
class Agreement:
    """The outcome of announcing a call: each rank's spec, or None for a rank that stands by."""

    team: Team
    specs: list[Spec | None]

    @property
    def first(self) -> Spec:
        return next(spec for spec in self.specs if spec is not None)

    @property
    def counts(self) -> list[int]:
        """The rows that each rank adds."""
        return [spec.shape[0] if spec and spec.counts else 0 for spec in self.specs]

    @property
    def contributors(self) -> int:
        return sum(spec is not None and spec.counts for spec in self.specs)

    @property
    def needs_grad(self) -> bool:
        return any(spec is not None and spec.needs_grad for spec in self.specs)


def announce(team: Team, call: str, tensor: Any, extra: Any = None, detail: object = None) -> Agreement:
    if not isinstance(tensor, Tensor):
        spec = Spec((), "", "", problem=f"a {type(tensor).__name__}")
    elif tensor.layout != torch.strided:
        spec = Spec((), "", "", problem=f"a {tensor.layout} tensor")
    else:
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        dtype = str(tensor.dtype).removeprefix("torch.")
        spec = Spec(tuple(tensor.shape), dtype, tensor.device.type, not team.is_filler, needs_grad, extra)
    return agreement(team, team.exchange(call, tuple(spec), detail))


def agreement(team: Team, facts: list[Any]) -> Agreement:
    return Agreement(team, [None if fields is None else Spec(*fields) for fields in facts])


def check_alike(call: str, agreed: Agreement, ragged: bool) -> None:
    """Every rank sees the same specs, so every rank raises the same error."""
    (first, one), *rest = specs = [(rank, spec) for rank, spec in enumerate(agreed.specs) if spec is not None]
    for rank, spec in specs:
        if spec.problem:
            raise TypeError(f"{call}: rank {rank} passed {spec.problem}, but a dense tensor is needed.")
    for rank, other in rest:
        if len(one.shape) != len(other.shape) or one.shape[ragged:] != other.shape[ragged:]:
            rule = "Only the first dimension may differ." if ragged else "They must be equal."
            raise ValueError(f"{call}: rank {first} has shape {one.shape} but rank {rank} has {other.shape}. {rule}")
        if (one.dtype, one.device) != (other.dtype, other.device):
            raise ValueError(
                f"{call}: rank {first} has torch.{one.dtype} of shape {one.shape} on {one.device} but rank {rank} has "
                f"torch.{other.dtype} of shape {other.shape} on {other.device}. Dtype and device type must be equal."
            )
        if one.extra != other.extra:
            raise ValueError(f"{call}: rank {first} passed {one.extra} but rank {rank} passed {other.extra}.")


def gather_rows(agreed: Agreement, rows: Tensor | None) -> Tensor:
    """Finish an announced gather. `rows` is None on a rank that stands by."""
    team, counts = agreed.team, agreed.counts
    rows = agreed.first.new((0, *agreed.first.shape[1:])) if rows is None else _plain(rows)[: counts[team.rank]]
    if 0 in (sum(counts), *rows.shape[1:]):
        return rows.new_empty((sum(counts), *rows.shape[1:]))
    return team.transport(rows.device).gather(rows, counts)


def scatter_sum(agreed: Agreement, rows: Tensor | None) -> Tensor:
    """The reverse of a gather: this rank's share of the sum. The announced `extra` holds the shares."""
    team, counts = agreed.team, agreed.first.extra
    rows = agreed.first.new(agreed.first.shape) if rows is None or team.is_filler else _plain(rows)
    if rows.numel() == 0:
        return rows.new_zeros((counts[team.rank], *rows.shape[1:]))
    return team.transport(rows.device).reduce_scatter(rows, counts)


def combine(agreed: Agreement, tensor: Tensor | None) -> Tensor:
    """Finish an announced reduction, into a new tensor. The announced `extra` holds the operation."""
    team, spec = agreed.team, agreed.first
    if tensor is None or team.is_filler:
        result = spec.new(spec.shape, _neutral(spec.extra, getattr(torch, spec.dtype)))
    else:
        result = _plain(tensor).clone(memory_format=torch.contiguous_format)
    if result.dtype == torch.bool and spec.extra == "sum":
        result = result.long()  # as `Tensor.sum` does
    if result.numel():
        team.transport(result.device).reduce(result, spec.extra)
    return result


def all_gather(team: Team, rows: Tensor) -> tuple[Tensor, list[int]]:
    """All ranks' rows, and how many came from each."""
    agreed = announce(team, "all_gather", rows)
    check_alike("all_gather", agreed, ragged=True)
    return gather_rows(agreed, rows), agreed.counts


def all_reduce(team: Team, tensor: Tensor, op: Op = "sum") -> tuple[Tensor, int]:
    """The reduced tensor, and how many ranks it came from."""
    agreed = announce(team, "all_reduce", tensor, op)
    check_alike("all_reduce", agreed, ragged=False)
    return combine(agreed, tensor), agreed.contributors


def copy_from(team: Team, source: int, tensors: Sequence[Tensor]) -> None:
    """Overwrite `tensors` with those of rank `source`. The ranks must have agreed on the call and on the shapes."""
    for batch in _batches([tensor.data for tensor in tensors if tensor.numel()]):  # .data: autograd sees no change
        transport = team.transport(batch[0].device)
        if len(batch) == 1 and batch[0].is_contiguous():
            transport.broadcast(batch[0], source)
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in batch])
        transport.broadcast(flat, source)
        if team.rank != source:
            _unflatten(flat, batch)


def average_in_place(team: Team, tensors: Sequence[Tensor]) -> None:
    """The ranks must have agreed on the call and on the shapes."""
    for batch in _batches([tensor.detach() for tensor in tensors if tensor.numel()]):
        flat = torch.cat([tensor.reshape(-1) for tensor in batch]).div_(team.size)
        team.transport(flat.device).reduce(flat, "sum")
        _unflatten(flat, batch)


def _unflatten(flat: Tensor, batch: list[Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in batch])
    torch._foreach_copy_(batch, [part.view_as(tensor) for part, tensor in zip(parts, batch, strict=True)])


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group by dtype and device, and keep the groups small enough to copy."""
    open_batches: dict[tuple, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        batch, size = open_batches.get(key := (tensor.dtype, tensor.device), ([], 0))
        if batch and size + tensor.nbytes > _BROADCAST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        open_batches[key] = batch, size + tensor.nbytes
    yield from (batch for batch, _ in open_batches.values())


def _plain(tensor: Tensor) -> Tensor:
    """Elements as they lie in memory: gloo silently sends the wrong ones of a strided view."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _neutral(op: Op, dtype: torch.dtype) -> float:
    if op in ("sum", "product"):
        return int(op == "product")
    if dtype.is_floating_point:
        return float("inf") if op == "min" else float("-inf")
    if dtype == torch.bool:
        return op == "min"
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def stand_in(call: str, finish: Any, ragged: bool = False) -> None:
    """Let a rank that stands by take part in `call`, which ends with `finish(agreement, tensor)`."""

    def follow(team: Team, facts: list[Any]) -> None:
        agreed = agreement(team, facts)
        check_alike(call, agreed, ragged)
        finish(agreed, None)

    Team.stand_ins[call] = follow


stand_in("all_gather", gather_rows, ragged=True)
stand_in("all_reduce", combine)
