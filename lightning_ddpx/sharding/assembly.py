"""Puts a split table, or anything else that has a row for each of its rows, back together in host memory."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.objects import collect_bytes, dumps
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sharding.partition import Partition
from lightning_ddpx.sharding.sources import PIECE_NUMEL, rows_in

_SPARSE: Call[int] = Call("saving sparse state", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_WANTED = ContextVar("wants_whole_tables", default=True)


@contextlib.contextmanager
def whole_tables_only_if(condition: bool) -> Iterator[None]:
    """Otherwise this rank's `state_dict` holds, for each table, a meta tensor of its shape."""
    token = _WANTED.set(condition)
    try:
        yield
    finally:
        _WANTED.reset(token)


def wants_whole_tables() -> bool:
    return _WANTED.get()


def assemble(team: Team, partition: Partition, mine: Tensor, wanted: Sequence[bool]) -> Tensor:
    """The whole on the ranks that want it, and a meta tensor on the others. The ranks have agreed on the call."""
    shape = (sum(partition.counts), *mine.shape[1:])
    whole = torch.empty(shape, dtype=mine.dtype, device="cpu" if wanted[team.rank] else "meta")
    transport, step, ranks = team.transport(torch.device("cpu")), rows_in(PIECE_NUMEL, shape), range(team.size)
    for start in range(0, max(partition.counts) if any(wanted) else 0, step):
        piece = mine.detach()[start : start + step].cpu().contiguous()
        ids = [partition.rows_of(rank, start, start + step) for rank in ranks]
        if sum(wanted) > 1:
            rows = transport.gather(piece, list(map(len, ids)))
        else:
            rows = transport.all_to_all(piece, [[len(theirs) * wants for wants in wanted] for theirs in ids])
        if wanted[team.rank]:
            whole.index_copy_(0, torch.cat(ids), rows)
    return whole


def assemble_sparse(team: Team, partition: Partition, mine: Tensor) -> Tensor | None:
    """The whole on rank 0."""
    mine = mine.detach().cpu().coalesce()
    indices = torch.cat([partition.ids_of(team.rank, mine.indices()[:1]), mine.indices()[1:]])
    parts = [pickle.loads(data) for data in collect_bytes(team, _SPARSE, dumps((indices, mine.values())))]
    if not parts:
        return None
    indices, values = torch.cat([part for part, _ in parts], 1), torch.cat([part for _, part in parts])
    shape = (sum(partition.counts), *mine.shape[1:])
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()
