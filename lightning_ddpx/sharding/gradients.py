"""Gives every rank the mean gradients that a sync has left with their owners alone."""

import pickle
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.collectives import copy_from
from lightning_ddpx.comm.objects import dumps, gather_bytes
from lightning_ddpx.comm.team import Team

_HELD: Call[int] = Call("sharing the owners' gradients", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def spread_gradients(team: Team, parameters: Sequence[Tensor], owners: Mapping[int, int]) -> None:
    """All ranks call it together. Sparse gradients are pickled, and dense ones are only listed before they travel."""
    held = {
        index: one.grad if one.grad.is_sparse else None
        for index, one in enumerate(parameters)
        if one.grad is not None and owners.get(id(one)) == team.rank
    }
    for owner, data in gather_bytes(team, _HELD, dumps(held)).items():
        dense = []
        for index, sparse in pickle.loads(data).items():
            parameter = parameters[index]
            if owner != team.rank:
                parameter.grad = torch.empty_like(parameter) if sparse is None else sparse.to(parameter.device)
            if sparse is None:
                dense.append(parameter.grad)
        copy_from(team, owner, dense)  # type: ignore[arg-type]
