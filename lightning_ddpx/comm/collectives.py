"""Collectives that check their arguments across ranks. Gradients are `gather.py`'s business."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddpx import _torch
from lightning_ddpx.comm.agree import Problem, first_difference, raise_first
from lightning_ddpx.comm.calls import Answers, Call, Filler, StandIn
from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transports.base import Op

_BROADCAST_BYTES = 32 * 1024 * 1024


class Spec(NamedTuple):
    """What a rank says about its tensor."""

    shape: tuple[int, ...] = ()
    dtype: str = ""
    device: str = ""
    needs_grad: bool = False
    extra: Any = None  # a further argument, which must be the same on all ranks
    problem: Problem | None = None

    def new(self, shape: Sequence[int], fill: float = 0) -> Tensor:
        return torch.full(tuple(shape), fill, dtype=getattr(torch, self.dtype), device=self.device)


@dataclass
class Agreement:
    """A call that the ranks have announced, with tensors that fit each other."""

    team: Team
    specs: Answers[Spec]

    @property
    def first(self) -> Spec:
        return self.specs.first

    @property
    def counts(self) -> list[int]:
        """The rows that each rank adds."""
        counted = self.specs.facts
        if len(self.specs.distinct) == 1 and len(counted) == self.team.size:
            return [self.first.shape[0]] * self.team.size
        return [counted[rank].shape[0] if rank in counted else 0 for rank in range(self.team.size)]

    @property
    def is_counted(self) -> bool:
        """Whether this rank adds its tensor."""
        return self.team.rank in self.specs.facts

    @property
    def contributors(self) -> int:
        return len(self.specs.facts)

    @property
    def needs_grad(self) -> bool:
        return any(spec.needs_grad for spec in self.specs.distinct.values())


class TensorCall:
    """A call on one tensor from each rank.

    Args:
        idle: Finishes the call on an idle rank, which passes None for its tensor.
        ragged: Whether the first dimension may differ between ranks.
        repeats: As for a `Call`. Only for a sum of tensors whose shape every rank must have.
    """

    def __init__(
        self,
        name: str,
        *,
        filler: Filler,
        idle: Callable[[Agreement, None], object],
        ragged: bool = False,
        repeats: bool = False,
    ) -> None:
        self.name, self._finish, self._ragged = name, idle, ragged
        self._call = Call(name, filler=filler, idle=StandIn(self._stand_in), facts=Spec, repeats=repeats)

    def announce(
        self, team: Team, tensor: Any, extra: Any = None, detail: Hashable = None, needs_grad: bool | None = None
    ) -> Agreement:
        """Raises the same error on every rank, unless all tensors fit.

        Args:
            needs_grad: For a call inside an autograd function's `forward`, where the tensor does not show it.
        """
        mine = self._spec_of(team, tensor, extra)
        if needs_grad is not None:
            mine = mine._replace(needs_grad=needs_grad)
        return self._check(team, team.exchange(self._call, mine, detail))

    def assume(self, team: Team, tensor: Tensor, extra: Any = None, counts: Sequence[int] = ()) -> Agreement:
        """Without a round, where an earlier one has shown that every rank is active, and now has a tensor like this.

        Args:
            counts: Each rank's rows, if they may differ.
        """
        team.control.skip_round(self._call)
        mine = self._spec_of(team, tensor, extra)
        if len(set(counts)) < 2:
            return Agreement(team, Answers.same_for_all(team.size, mine))
        specs = {rank: mine._replace(shape=(count, *mine.shape[1:])) for rank, count in enumerate(counts)}
        return Agreement(team, Answers(specs, specs, specs))

    def _stand_in(self, team: Team, specs: Answers[Spec]) -> None:
        self._finish(self._check(team, specs), None)

    def _spec_of(self, team: Team, tensor: Any, extra: Any) -> Spec:
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            needs_grad = tensor.requires_grad and torch.is_grad_enabled()
            dtype = str(tensor.dtype).removeprefix("torch.")
            return Spec(tuple(tensor.shape), dtype, tensor.device.type, needs_grad, extra)
        kind = f"{tensor.layout} tensor" if isinstance(tensor, Tensor) else type(tensor).__name__
        message = f"{self.name}: rank {team.rank} passed a {kind}, but a dense tensor is needed."
        return Spec(problem=Problem(TypeError, message))

    def _check(self, team: Team, answers: Answers[Spec]) -> Agreement:
        specs = answers.distinct
        raise_first(spec.problem for spec in specs.values())
        difference = first_difference(specs, lambda spec: (self._form(spec), spec.dtype, spec.device, spec.extra))
        if difference is None:
            return Agreement(team, answers)

        one, other = difference.first, difference.other
        first_rank, rank = f"{self.name}: rank {difference.first_rank}", f"rank {difference.rank}"
        if self._form(one) != self._form(other):
            rule = "Only the first dimension may differ." if self._ragged else "They must be equal."
            raise ValueError(f"{first_rank} has shape {one.shape} but {rank} has {other.shape}. {rule}")
        if (one.dtype, one.device) != (other.dtype, other.device):
            raise ValueError(
                f"{first_rank} has torch.{one.dtype} of shape {one.shape} on {one.device} but {rank} has "
                f"torch.{other.dtype} of shape {other.shape} on {other.device}. Dtype and device type must be equal."
            )
        raise ValueError(f"{first_rank} passed {one.extra} but {rank} passed {other.extra}.")

    def _form(self, spec: Spec) -> tuple:
        """The part of the shape that must be the same on all ranks."""
        return (len(spec.shape), spec.shape[1:]) if self._ragged else spec.shape


def gather_rows(agreed: Agreement, rows: Tensor | None) -> Tensor:
    """Finish an announced gather."""
    team, counts = agreed.team, agreed.counts
    if rows is None:
        rows = agreed.first.new((0, *agreed.first.shape[1:]))
    rows = _plain(rows)[: counts[team.rank]]
    if 0 in (sum(counts), *rows.shape[1:]):
        return rows.new_empty((sum(counts), *rows.shape[1:]))
    return team.transport(rows.device).gather(rows, counts)


def scatter_sum(agreed: Agreement, rows: Tensor | None) -> Tensor:
    """The reverse of a gather: this rank's share of the sum. The announced `extra` holds the shares."""
    team, counts = agreed.team, agreed.first.extra
    if rows is None or not agreed.is_counted:
        rows = agreed.first.new(agreed.first.shape)
    if rows.numel() == 0:
        return rows.new_zeros((counts[team.rank], *rows.shape[1:]))
    return team.transport(rows.device).reduce_scatter(_plain(rows), counts)


def combine(agreed: Agreement, tensor: Tensor | None) -> Tensor:
    """Finish an announced reduction, into a new tensor. The announced `extra` holds the operation."""
    spec, op = agreed.first, agreed.first.extra
    if tensor is None or not agreed.is_counted:
        result = spec.new(spec.shape, _neutral(op, getattr(torch, spec.dtype)))
    else:
        result = _plain(tensor).clone(memory_format=torch.contiguous_format)
    if result.dtype == torch.bool and op == "sum":
        result = result.long()  # as `Tensor.sum` does
    if result.numel():
        agreed.team.transport(result.device).reduce(result, op)
    return result


def all_gather(team: Team, call: TensorCall, rows: Tensor) -> Tensor:
    return gather_rows(call.announce(team, rows), rows)


def all_reduce(team: Team, call: TensorCall, tensor: Tensor, op: Op = "sum") -> Tensor:
    return combine(call.announce(team, tensor, op), tensor)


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
    _torch.copy_each(batch, [part.view_as(tensor) for part, tensor in zip(parts, batch, strict=True)])


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group by dtype and device, and keep the groups small enough to copy."""
    open_batches: dict[tuple, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        batch, size = open_batches.get(kind, ([], 0))
        if batch and size + tensor.nbytes > _BROADCAST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        open_batches[kind] = batch, size + tensor.nbytes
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
