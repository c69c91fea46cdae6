"""Averages gradients that no bucket carried: sparse ones, late ones, and those of newly unfrozen parameters."""

import torch
from torch import Tensor

from lightning_ddpx.comm.collectives import all_gather
from lightning_ddpx.comm.team import Team


@torch.no_grad()
def average_straggler(team: Team, parameter: Tensor, gradient: Tensor | None, sparse_dims: int) -> Tensor:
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
    with team.counting_everyone():  # what a filler holds here is from its earlier, real batches
        indices, values = all_gather(team, indices)[0].T, all_gather(team, values)[0]
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False).coalesce()
