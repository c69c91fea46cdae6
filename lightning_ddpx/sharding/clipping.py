"""Gradient clipping that sees the whole gradient, though each rank holds only a part, or a sparse one."""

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
def clip_by_norm(team: Team, parameters: Iterable[Tensor], split: Collection[int], max_norm: float) -> Tensor:
    """Returns the norm before clipping. `split` holds the ids of the parameters whose gradient no other rank has."""
    parameters = list(parameters)
    device = next((one.device for one in parameters if not one.is_cpu), torch.device("cpu"))
    shared = _values(one for one in parameters if id(one) not in split)
    own = _values(one for one in parameters if id(one) in split)
    squares = _squares(own, device)
    if split:
        squares = all_reduce(team, _NORM, squares)
    norm = (squares + _squares(shared, device)).sqrt()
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


def _squares(values: list[Tensor], device: torch.device) -> Tensor:
    norms = [torch.linalg.vector_norm(one).to(device, torch.float64) for one in values]
    return torch.stack(norms).square().sum() if norms else torch.zeros((), dtype=torch.float64, device=device)
