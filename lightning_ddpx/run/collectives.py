"""The collectives that Lightning and its users ask a strategy for."""

import pickle
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_ddpx.comm.calls import Call, Filler, StandIn, do_nothing
from lightning_ddpx.comm.collectives import TensorCall, combine, gather_rows
from lightning_ddpx.comm.gather import as_rows, finish_gather
from lightning_ddpx.comm.objects import broadcast_bytes, receive_bytes
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run.evenness import Evenness
from lightning_ddpx.run.ragged import RaggedStack

_BARRIER: Call[None] = Call("barrier", filler=Filler.COUNTS, idle=StandIn(do_nothing))
_BROADCAST: Call[Any] = Call("broadcast", filler=Filler.COUNTS, idle=StandIn(receive_bytes))
# A filler has a say, since callbacks decide by a rank's clock or its weights.
_DECISION: Call[bool] = Call("reduce_boolean_decision", filler=Filler.COUNTS, idle=StandIn(do_nothing))
_GATHER = TensorCall("self.all_gather", filler=Filler.LEFT_OUT, idle=gather_rows, ragged=True)
_PADDED_GATHER = TensorCall("self.all_gather with padding", filler=Filler.COUNTS, idle=gather_rows, ragged=True)
_REDUCE = TensorCall("strategy.reduce", filler=Filler.LEFT_OUT, idle=combine)
_OPS = {"mean": "sum", "avg": "sum", "sum": "sum", "min": "min", "max": "max", "product": "product"}


@torch.compiler.disable
def barrier(team: Team) -> None:
    team.exchange(_BARRIER)


@torch.compiler.disable
def broadcast(team: Team, value: Any, source: int) -> Any:
    if team.size == 1:
        return value
    data = broadcast_bytes(team, _BROADCAST, pickle.dumps(value) if team.rank == source else b"", source)
    return value if team.rank == source else pickle.loads(data)


@torch.compiler.disable
def decide(team: Team, decision: bool, unanimous: bool) -> bool:
    decisions = team.exchange(_DECISION, bool(decision)).values()
    return all(decisions) if unanimous else any(decisions)


@torch.compiler.disable
def reduce(team: Team, tensor: Any, reduce_op: ReduceOp | str | None, evenness: Evenness) -> Any:
    """In place, as in `ddp`. But the mean of integers is not floored: it comes back as a new, floating tensor."""
    if team.size == 1 or not isinstance(tensor, Tensor):
        return tensor
    name = _name_of(reduce_op)
    agreed = _REDUCE.announce(team, tensor, _OPS[name])
    result = combine(agreed, tensor)
    evenness.note_collective(_REDUCE.name)
    if name in ("mean", "avg"):
        result = result / agreed.contributors
    if result.dtype != tensor.dtype:
        return result
    tensor.data.copy_(result)
    return tensor


@torch.compiler.disable
def all_gather(team: Team, tensor: Tensor, sync_grads: bool, evenness: Evenness) -> Tensor:
    """Stacked, with one entry for each rank that has a batch. Rows of different numbers come as one single entry."""
    if not torch.distributed.is_initialized():  # as in `ddp`
        return tensor
    mine = as_rows(tensor if sync_grads else tensor.detach())
    if team.size == 1:
        return mine.view(1, *tensor.shape)
    agreed = (_PADDED_GATHER if evenness.is_padded else _GATHER).announce(team, mine)
    rows = finish_gather(agreed, mine)
    counts = {spec.shape[0] for spec in agreed.specs.values()}
    evenness.note_collective(_GATHER.name, is_ragged=len(counts) != 1)
    if len(counts) != 1:
        is_strided = team is team.world and evenness.has_dealt_by_stride
        labelled_on = team.rank if evenness.may_count_on_rank else None
        is_ddps = is_strided or labelled_on is not None
        return RaggedStack.of(rows, agreed.counts, is_strided, labelled_on) if is_ddps else rows[None]
    entry_shape = (counts.pop(), *rows.shape[1:]) if tensor.dim() else ()
    return rows.view(agreed.contributors, *entry_shape)


def _name_of(reduce_op: ReduceOp | str | None) -> str:
    op = reduce_op.op if isinstance(reduce_op, ReduceOp) and hasattr(reduce_op, "op") else reduce_op
    name = "sum" if op is None else str(getattr(op, "name", op)).lower()
    if name not in _OPS:
        raise ValueError(f"reduce_op must be one of {', '.join(_OPS)}, not {reduce_op!r}.")
    return name
