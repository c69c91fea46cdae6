"""Averages gradients that no bucket carried: sparse ones, late ones, and those of newly unfrozen parameters."""

import torch
from torch import Tensor

from lightning_ddpx.comm.calls import Filler
from lightning_ddpx.comm.collectives import TensorCall, all_gather, gather_rows
from lightning_ddpx.comm.team import Team

# What a filler holds here is from its earlier, real batches.
_SPARSE = TensorCall("averaging a sparse gradient", filler=Filler.COUNTS, idle=gather_rows, ragged=True)


@torch.no_grad()
def average_leftover(team: Team, parameter: Tensor, gradient: Tensor | None, sparse_dims: int) -> Tensor:
    """The mean over all ranks, with None as zero. It is sparse if `sparse_dims` is not 0."""
    if not sparse_dims:
        mean = torch.zeros_like(parameter, memory_format=torch.contiguous_format)
        if gradient is not None:
            mean.add_(gradient).div_(team.size)
        if mean.numel():
            team.transport(mean.device).reduce(mean, "sum")
        return mean if parameter.is_contiguous() else torch.empty_like(parameter).copy_(mean)

    if gradient is None:
        indices = parameter.new_empty((0, sparse_dims), dtype=torch.long)
        values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
    else:
        gradient = gradient.coalesce()
        indices, values = gradient.indices().T, gradient.values() / team.size
    indices, values = all_gather(team, _SPARSE, indices).T, all_gather(team, _SPARSE, values)
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False).coalesce()
