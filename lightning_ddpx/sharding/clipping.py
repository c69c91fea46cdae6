"""Gradient clipping that sees the whole gradient, though each rank holds only a part, or a sparse one."""

import math
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from lightning_ddpx._torch import sparse_values
from lightning_ddpx.comm.calls import Filler
from lightning_ddpx.comm.collectives import TensorCall, all_reduce, combine
from lightning_ddpx.comm.team import Team

# A filler owns parameters, and has their gradients, like any rank.
_NORM = TensorCall("clipping gradients by their norm", filler=Filler.COUNTS, idle=combine, repeats=True)


@torch.no_grad()
def clip_by_norm(
    team: Team,
    parameters: Iterable[Tensor],
    split: Collection[int],
    max_norm: float,
    order: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Returns the norm before clipping. `split` holds the ids of the parameters whose gradient no other rank has."""
    parameters = list(parameters)
    device = next((one.device for one in parameters if not one.is_cpu), torch.device("cpu"))
    shared = _values(one for one in parameters if id(one) not in split)
    own = _values(one for one in parameters if id(one) in split)
    ours, common = _total(own, order, device), _total(shared, order, device)
    if split:
        ours = all_reduce(team, _NORM, ours, "max" if order == math.inf else "sum")
    norm = torch.maximum(ours, common) if order == math.inf else (ours + common) ** (1 / order)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The total norm of order {order} of the gradients is non-finite, so it cannot be clipped.")
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # as in torch.nn.utils.clip_grad_norm_
    for values in shared + own:
        values.mul_(factor.to(values.device))
    return norm


@torch.no_grad()
def clip_by_value(parameters: Iterable[Tensor], limit: float) -> None:
    for values in _values(parameters):
        values.clamp_(-limit, limit)


def _values(parameters: Iterable[Tensor]) -> list[Tensor]:
    values = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            values.append(sparse_values(parameter.grad))
        elif gradient is not None:
            values.append(gradient)
    return values


def _total(values: list[Tensor], order: float, device: torch.device) -> Tensor:
    """The sum of the powers, or for the infinite order the largest value."""
    norms = [torch.linalg.vector_norm(one, order).to(device, torch.float64) for one in values if one.numel()]
    if not norms:
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack(norms).max() if order == math.inf else torch.stack(norms).pow(order).sum()
