"""Collectives that gradients flow through.

Each rank backpropagates its own loss, and the wrapper then averages over the ranks. The gradient of a gathered row is
therefore the *sum* of what every rank's loss asks of it. Keeping only this rank's part, as many gathers do, gives the
right loss and 1/W of the encoder's gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddpx.comm.collectives import (
    Agreement,
    announce,
    check_alike,
    combine,
    gather_rows,
    scatter_sum,
    stand_in,
)
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.team import Team

_GATHER, _REDUCE = "all_gather_with_grad", "all_reduce_with_grad"


@torch.compiler.disable
def all_gather_with_grad(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's rows, concatenated in rank order. Ranks may hold different numbers of rows, or none.

    A scalar counts as one row. Without other ranks, this returns `tensor`.
    """
    team = find_team(group)
    return tensor if team is None else gather(team, tensor)[0]


@torch.compiler.disable
def all_reduce_with_grad(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The sum of every rank's tensor, as a new tensor. Without other ranks, this returns `tensor`."""
    team = find_team(group)
    return tensor if team is None else add_up(team, tensor)


@torch.compiler.disable
def local_rows(tensor: Tensor, group: dist.ProcessGroup | None = None) -> slice:
    """Where this rank's rows lie in `all_gather_with_grad(tensor)`. Every rank must call it."""
    team = find_team(group)
    if team is None:
        return slice(0, len(torch.atleast_1d(tensor)))
    agreed = announce(team, "local_rows", _as_rows(tensor))
    check_alike("local_rows", agreed, ragged=True)
    if team.is_filler:  # its batch is like the first rank's that has one, and the user's code needs as many rows
        return slice(0, min(len(_as_rows(tensor)), sum(agreed.counts)))
    start = sum(agreed.counts[: team.rank])
    return slice(start, start + agreed.counts[team.rank])


def gather(team: Team, tensor: Tensor, call: str = _GATHER, detail: object = None) -> tuple[Tensor, Agreement]:
    rows = _as_rows(tensor)
    agreed = announce(team, call, rows, detail=detail)
    check_alike(call, agreed, ragged=True)
    return apply_collective(_Gather, agreed, rows), agreed


def add_up(team: Team, tensor: Tensor) -> Tensor:
    agreed = announce(team, _REDUCE, tensor, "sum")
    check_alike(_REDUCE, agreed, ragged=False)
    return apply_collective(_Sum, agreed, tensor)


def average_gradient(agreed: Agreement, tensor: Tensor) -> Tensor:
    """`tensor` itself, which all ranks hold alike. Backward gives each the mean gradient, as the wrapper would."""
    return apply_collective(_Replicated, agreed, tensor)


class GatherLayer(torch.autograd.Function):
    """`GatherLayer.apply(tensor)` is `all_gather_with_grad(tensor)`, for code written against this form."""

    @classmethod
    def apply(cls, tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:  # type: ignore[override]
        return all_gather_with_grad(tensor, group)


def apply_collective(function: type[torch.autograd.Function], agreed: Agreement, *arguments: Any) -> Tensor:
    """Run an announced collective so that, if its backward is needed on any rank, it is there on all."""
    anchor = None
    if agreed.needs_grad:  # a rank without rows often passes a fresh empty tensor, which needs no gradient
        anchor = torch.empty(0, device="cpu", requires_grad=True)
    result = function.apply(agreed, anchor, *arguments)
    if result.grad_fn is not None:
        number = result.grad_fn.collective = agreed.team.monitor.rounds
        if agreed.team.tape is not None:
            agreed.team.tape[number] = result.reshape(-1)[:0].sum().real + agreed.team.tape.get(number, 0)
    return result


def collectives_behind(loss: Tensor) -> set[int]:
    """The numbers of the collectives whose backward `loss.backward()` will enter."""
    seen, todo = set(), [loss.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [earlier for earlier, _ in node.next_functions]
    return {node.collective for node in seen if hasattr(node, "collective")}


def announce_backward(ctx: Any, call: str, gradient: Tensor, extra: Any) -> Agreement:
    """Enter the backward of the collective that `ctx` belongs to."""
    team = ctx.team
    if team.overlap is not None:
        team.overlap.backward_started()
    return announce(team, f"the backward of {call}", gradient, extra, f"call {ctx.collective}")


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if isinstance(tensor, Tensor) and tensor.dim() == 0 else tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, agreed: Agreement, anchor: Tensor | None, rows: Tensor) -> Tensor:
        ctx.team, ctx.counts, ctx.shape = agreed.team, agreed.counts, rows.shape
        return gather_rows(agreed, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        mine = apply_collective(_Scatter, announce_backward(ctx, _GATHER, gradient, ctx.counts), gradient)
        return None, None, mine if mine.shape == ctx.shape else _zeros_after(mine, ctx.shape)


class _Scatter(torch.autograd.Function):
    """The backward of the gather, differentiable in turn for gradient penalties."""

    @staticmethod
    def forward(ctx: Any, agreed: Agreement, anchor: Tensor | None, rows: Tensor) -> Tensor:
        ctx.team = agreed.team
        return scatter_sum(agreed, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        return None, None, gather(ctx.team, gradient)[0]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, agreed: Agreement, anchor: Tensor | None, tensor: Tensor) -> Tensor:
        ctx.team = agreed.team
        return combine(agreed, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        return None, None, apply_collective(_Sum, announce_backward(ctx, _REDUCE, gradient, "sum"), gradient)


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, agreed: Agreement, anchor: Tensor | None, tensor: Tensor) -> Tensor:
        ctx.team, ctx.holders = agreed.team, max(agreed.contributors, 1)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        return None, None, combine(announce_backward(ctx, _REDUCE, gradient, "sum"), gradient) / ctx.holders


def _zeros_after(rows: Tensor, shape: torch.Size) -> Tensor:
    """A filler's rows were left out of the gather, so their gradient is zero."""
    return torch.cat([rows, rows.new_zeros(shape)])


stand_in(_GATHER, gather_rows, ragged=True)
stand_in(_REDUCE, combine)
stand_in("local_rows", lambda agreed, rows: None, ragged=True)
stand_in(f"the backward of {_GATHER}", scatter_sum)
stand_in(f"the backward of {_REDUCE}", combine)
