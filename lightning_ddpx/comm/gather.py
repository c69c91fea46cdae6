"""Collectives that gradients flow through.

Each rank backpropagates its own loss, and the wrapper then averages over the ranks. The gradient of a gathered row is
therefore the *sum* of what every rank's loss asks of it. Keeping only this rank's part, as many gathers do, gives the
right loss and 1/W of the encoder's gradient.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_ddpx.comm.calls import Filler
from lightning_ddpx.comm.collectives import Agreement, TensorCall, combine, gather_rows, scatter_sum
from lightning_ddpx.comm.graph import keep_backward_on_one_thread
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.tape import Mark
from lightning_ddpx.comm.team import Team

_GATHER = TensorCall("all_gather_with_grad", filler=Filler.LEFT_OUT, idle=gather_rows, ragged=True)
_GATHER_BACKWARD = TensorCall(f"the backward of {_GATHER.name}", filler=Filler.LEFT_OUT, idle=scatter_sum, repeats=True)
_SUM = TensorCall("all_reduce_with_grad", filler=Filler.LEFT_OUT, idle=combine)
_SUM_BACKWARD = TensorCall(f"the backward of {_SUM.name}", filler=Filler.LEFT_OUT, idle=combine, repeats=True)
_LOCAL_ROWS = TensorCall("local_rows", filler=Filler.LEFT_OUT, idle=lambda agreed, rows: None, ragged=True)


@torch.compiler.disable
def all_gather_with_grad(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's rows, concatenated in rank order. Ranks may hold different numbers of rows, or none.

    A scalar counts as one row. Without other ranks, this returns `tensor`.
    """
    return gather(find_team(group), tensor)


@torch.compiler.disable
def all_reduce_with_grad(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The sum of every rank's tensor, as a new tensor. Without other ranks, this returns `tensor`."""
    return add_up(find_team(group), tensor)


@torch.compiler.disable
def local_rows(tensor: Tensor, group: dist.ProcessGroup | None = None) -> slice:
    """Where this rank's rows lie in `all_gather_with_grad(tensor)`. Every rank must call it."""
    team = find_team(group)
    if team.size == 1:
        return slice(0, len(torch.atleast_1d(tensor)))
    rows = as_rows(tensor)
    agreed = _LOCAL_ROWS.announce(team, rows)
    if not agreed.is_counted:  # a filler's batch is like the first active rank's, and the user's code needs as many
        return slice(0, min(len(rows), sum(agreed.counts)))
    start = sum(agreed.counts[: team.rank])
    return slice(start, start + len(rows))


def gather(team: Team, tensor: Tensor, counts: Sequence[int] | None = None) -> Tensor:
    """With `counts`, the call is assumed, and not announced."""
    if team.size == 1:
        return tensor
    rows = as_rows(tensor)
    agreed = _GATHER.announce(team, rows) if counts is None else _GATHER.assume(team, rows, counts=counts)
    return finish_gather(agreed, rows)


def finish_gather(agreed: Agreement, rows: Tensor) -> Tensor:
    return _apply(_Gather, agreed, rows)


def add_up(team: Team, tensor: Tensor, is_assumed: bool = False) -> Tensor:
    if team.size == 1:
        return tensor
    return _apply(_Sum, (_SUM.assume if is_assumed else _SUM.announce)(team, tensor, "sum"), tensor)


def average_gradient(team: Team, tensor: Tensor, holders: int) -> Tensor:
    """`tensor` itself, which `holders` ranks hold alike. Backward gives each the mean gradient, like the wrapper."""
    if team.size == 1:
        return tensor
    return marked(team, _Replicated.apply(team, max(holders, 1), tensor))


def as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if isinstance(tensor, Tensor) and tensor.dim() == 0 else tensor


@dataclass
class _Application:
    """What `GatherLayer.apply` and `forward` tell each other. As arguments, each would need a result of `backward`."""

    team: Team
    needs_grad: bool  # on this rank, and after `forward` on any


_APPLICATION: ContextVar[_Application] = ContextVar("application")


class GatherLayer(torch.autograd.Function):
    """`GatherLayer.apply(tensor, group=None)` is `all_gather_with_grad`, as an autograd function to build on.

    A subclass may override `forward` and `backward`, and call these, once each, with its own `ctx`. Its `forward` may
    take further arguments, and `group` is then passed by name.
    """

    @staticmethod
    @torch.compiler.disable
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        """Every rank's rows, concatenated in rank order."""
        application = _APPLICATION.get(None) or _Application(find_team(), needs_grad=True)
        ctx.team = team = application.team
        if team.size == 1:
            return tensor
        rows = as_rows(tensor)
        agreed = _GATHER.announce(team, rows, needs_grad=application.needs_grad)
        application.needs_grad = agreed.needs_grad
        ctx.input_shape, ctx.collective_mark = tensor.shape, _mark(team)
        return _Gather.forward(ctx, agreed, None, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        """The gradient of this rank's rows, summed over the ranks."""
        if ctx.team.size == 1:
            return gradient
        return _Gather.backward(ctx, gradient)[-1].reshape(ctx.input_shape)

    @classmethod
    @torch.compiler.disable
    def apply(cls, tensor: Tensor, *others: Any, group: dist.ProcessGroup | None = None) -> Any:
        if len(others) == 1 and group is None and cls.forward is GatherLayer.forward:
            group, others = others[0], ()
        team = find_team(group)
        if team.size == 1 and cls is GatherLayer and not others:
            return tensor
        needs_grad = any(isinstance(one, Tensor) and one.requires_grad for one in (tensor, *others))
        application = _Application(team, needs_grad and torch.is_grad_enabled())
        token = _APPLICATION.set(application)
        try:
            result = super().apply(_as_anchor(tensor), *others)
        finally:
            _APPLICATION.reset(token)
        if not application.needs_grad:
            return apply_to_collection(result, Tensor, Tensor.detach)
        return result if team.size == 1 else apply_to_collection(result, Tensor, lambda one: marked(team, one))


def _as_anchor(tensor: Tensor) -> Tensor:
    """`tensor`, needing a gradient: only inside `forward` does a rank learn whether another needs its backward."""
    if not (isinstance(tensor, Tensor) and torch.is_grad_enabled()) or tensor.requires_grad:
        return tensor
    leaf = tensor.clone() if tensor.is_inference() else tensor.detach()
    return leaf.requires_grad_(leaf.is_floating_point() or leaf.is_complex())


def anchor_if(needs_grad: bool) -> Tensor | None:
    """A further input, so that a collective's backward is there on all ranks if any needs it.

    A rank without rows often passes a fresh empty tensor, which needs no gradient.
    """
    return torch.empty(0, device="cpu", requires_grad=True) if needs_grad else None


def marked(team: Team, result: Tensor) -> Tensor:
    """The mark is the same on every rank, so the ranks can tell whether they are in the backward of one collective."""
    if result.is_cpu:
        keep_backward_on_one_thread()
    node: Any = result.grad_fn
    if node is not None:
        node.collective_mark = _mark(team)
        if (tape := team.step.tape) is not None:
            tape.record(node.collective_mark, result)
    return result


def enter_backward(ctx: Any) -> str:
    """For the marked collective that `ctx` belongs to. Returns the detail of its backward's call."""
    team, (_, number) = ctx.team, ctx.collective_mark
    if team.overlapping is not None:
        team.overlapping.join_backward()
    return f"call {number}"


def _mark(team: Team) -> Mark:
    return team.name, team.control.position


def _apply(function: type[torch.autograd.Function], agreed: Agreement, tensor: Tensor) -> Tensor:
    return marked(agreed.team, function.apply(agreed, anchor_if(agreed.needs_grad), tensor))


def _announce_backward(ctx: Any, call: TensorCall, gradient: Tensor, extra: Any) -> Agreement:
    return call.announce(ctx.team, gradient, extra, enter_backward(ctx))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, agreed: Agreement, anchor: Tensor | None, rows: Tensor) -> Tensor:
        ctx.team, ctx.counts, ctx.shape = agreed.team, agreed.counts, rows.shape
        return gather_rows(agreed, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        agreed = _announce_backward(ctx, _GATHER_BACKWARD, gradient, ctx.counts)
        mine = _apply(_Scatter, agreed, gradient)
        return None, None, mine if mine.shape == ctx.shape else _zeros_after(mine, ctx.shape)


class _Scatter(torch.autograd.Function):
    """The backward of the gather, differentiable in turn for gradient penalties."""

    @staticmethod
    def forward(ctx: Any, agreed: Agreement, anchor: Tensor | None, rows: Tensor) -> Tensor:
        ctx.team = agreed.team
        return scatter_sum(agreed, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        return None, None, gather(ctx.team, gradient)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, agreed: Agreement, anchor: Tensor | None, tensor: Tensor) -> Tensor:
        ctx.team = agreed.team
        return combine(agreed, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        agreed = _announce_backward(ctx, _SUM_BACKWARD, gradient, "sum")
        return None, None, _apply(_Sum, agreed, gradient)


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, team: Team, holders: int, tensor: Tensor) -> Tensor:
        ctx.team, ctx.holders = team, holders
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        agreed = _announce_backward(ctx, _SUM_BACKWARD, gradient, "sum")
        return None, None, combine(agreed, gradient) / ctx.holders


def _zeros_after(rows: Tensor, shape: torch.Size) -> Tensor:
    """A filler's rows were left out of the gather, so their gradient is zero."""
    return torch.cat([rows, rows.new_zeros(shape)])
