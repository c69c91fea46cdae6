"""The collectives that Lightning and its users ask a strategy for."""

import pickle
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_ddpx.comm.collectives import all_reduce, gather_rows, stand_in
from lightning_ddpx.comm.gather import gather
from lightning_ddpx.comm.objects import broadcast_bytes, receive_bytes
from lightning_ddpx.comm.team import Team

_GATHER = "self.all_gather"
_OPS = {"mean": "sum", "avg": "sum", "sum": "sum", "min": "min", "max": "max", "product": "product"}


def broadcast(team: Team, value: Any, source: int) -> Any:
    data = broadcast_bytes(team, "broadcast", pickle.dumps(value) if team.rank == source else b"", source)
    return value if team.rank == source else pickle.loads(data)


@torch.compiler.disable
def reduce(team: Team, tensor: Tensor, reduce_op: ReduceOp | str | None) -> Tensor:
    """In place, as in `ddp`. But the mean of integers is not floored: it comes back as a new, floating tensor."""
    name = "sum" if reduce_op is None else str(getattr(getattr(reduce_op, "op", reduce_op), "name", reduce_op)).lower()
    if name not in _OPS:
        raise ValueError(f"reduce_op must be one of {', '.join(_OPS)}, not {reduce_op!r}.")
    result, contributors = all_reduce(team, tensor, _OPS[name])  # type: ignore[arg-type]
    if name in ("mean", "avg"):
        result = result / contributors
    if result.dtype != tensor.dtype:
        return result
    tensor.data.copy_(result)
    return tensor


@torch.compiler.disable
def all_gather(team: Team, tensor: Tensor, sync_grads: bool) -> Tensor:
    """Stacked, with one entry for each rank that has a batch. Rows of different numbers come as one single entry."""
    rows, agreed = gather(team, tensor if sync_grads else tensor.detach(), _GATHER)
    counts = {spec.shape[0] for spec in agreed.specs if spec and spec.counts}
    if len(counts) != 1:
        return rows[None]
    return rows.view(agreed.contributors, *((counts.pop(), *rows.shape[1:]) if tensor.dim() else ()))


stand_in(_GATHER, gather_rows, ragged=True)
Team.stand_ins["broadcast"] = lambda team, facts: receive_bytes(team, "broadcast", facts)  # as in `trainer.log_dir`
