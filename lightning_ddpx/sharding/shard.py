"""One rank's rows of a table, and the exchanges that read them, write them and bring them their gradient."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sharding.assembly import assemble, wants_whole_tables
from lightning_ddpx.sharding.cache import RowCache, fingerprints
from lightning_ddpx.sharding.partition import Partition
from lightning_ddpx.sharding.problems import Problem, raise_first
from lightning_ddpx.sharding.route import Route

_READ, _WRITE, _ASSEMBLE = "a DistEmbedding lookup", "a write to a DistEmbedding", "a DistEmbedding's state_dict"
_GRADIENT, _COMPARE = f"the backward of {_READ}", "a DistEmbedding's first lookup"
_COMPARED_ROWS = 4
_SHARDS: "weakref.WeakValueDictionary[str, Shard]" = weakref.WeakValueDictionary()
_USES: Counter[str] = Counter()
_ON_EVERY_RANK = "Each rank holds some rows of the table, so call state_dict() on every rank, and then save it on one."


class _Request(NamedTuple):
    key: str
    problem: Problem
    counts: list[int]  # of ids, for each owner
    flag: bool  # for a lookup, that it uses the cache; for a gradient, that it counts; for the state, that it is wanted


Requests = list[_Request | None]  # None for a rank that only serves


class Shard:
    """Without other ranks it holds every row, and works the same way."""

    def __init__(self, weight: nn.Parameter, rows: int, backend: str, sparse: bool, padding_idx: int | None) -> None:
        self.weight, self.backend, self.sparse, self.padding_idx = weight, backend, sparse, padding_idx
        self.partition, self.rank = Partition.of(rows, 1), 0
        self.cache: RowCache | None = None
        self.may_repeat = False  # whether `nn.init` may have drawn the same rows on every rank
        self.key = ""  # the same on all ranks, which lets one that is elsewhere find the table that it is asked for

    @property
    def is_split(self) -> bool:
        return len(self.partition.counts) > 1

    @staticmethod
    def next_number() -> int:
        return _USES[""] + 1

    def split(self, partition: Partition, rank: int, number: int, name: str | None) -> None:
        self.partition, self.rank, self.key, _USES[""] = partition, rank, f"{name or 'table'} {number}", number
        _SHARDS[self.key] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.key:  # a copy is another table
            _USES[self.key] += 1
            self.key += f", copy {_USES[self.key]}"
            _SHARDS[self.key] = self

    def read(self, route: Route | None, problem: Problem, cached: bool) -> Tensor:
        """The rows of `route.ids`."""
        if self.may_repeat:
            self._compare(*self._request(_COMPARE, problem, [], False))
        return self._read(*self._request(_READ, problem, route.counts() if route else [], cached), route)

    def write(self, route: Route | None, problem: Problem, rows: Tensor | None) -> None:
        team = self.team()
        kept = slice(0 if team is not None and team.is_filler else None)
        team, requests = self._request(_WRITE, problem, route.counts(kept) if route else [], False)
        assert route is not None and rows is not None
        self._write(team, requests, route.local[kept], rows[kept])

    def gradient(self, route: Route, gradient: Tensor) -> Tensor | None:
        """From the gradient of this rank's lookup, that of its own rows: the mean over the ranks that give a loss."""
        team = self.team()
        counts = team is None or not team.is_filler
        kept: Any = (
            slice(0) if not counts else slice(None) if self.padding_idx is None else route.ids != self.padding_idx
        )
        if team is not None and team.overlap is not None:
            team.overlap.backward_started()
        team, requests = self._request(_GRADIENT, None, route.counts(kept), counts)
        return self._gradient(team, requests, route.local[kept], gradient[kept] / (1 if team is None else team.givers))

    def whole(self) -> Tensor:
        try:
            return self._whole(*self._request(_ASSEMBLE, None, [], wants_whole_tables()))
        except RankError as error:
            raise RankError(f"{error}\n{_ON_EVERY_RANK}") from None

    def team(self) -> Team | None:
        if not self.is_split:
            return None
        team, size = find_team(torch.distributed.group.WORLD), len(self.partition.counts)
        if team is None or (team.rank, team.size) != (self.rank, size):
            raise RuntimeError(
                f"This DistEmbedding holds the rows of rank {self.rank} of {size}, and that process group is gone. "
                "Save its state_dict while all ranks are running, and load that into a new table."
            )
        return team

    def _request(self, call: str, problem: Problem, counts: list[int], flag: bool) -> tuple[Team | None, Requests]:
        team, mine = self.team(), (self.key, problem, counts, flag)
        return team, _parse(call, [mine] if team is None else team.exchange(call, mine, self.key))

    def _read(self, team: Team | None, requests: Requests, route: Route | None = None) -> Tensor:
        table, counts = self.weight.detach(), _matrix(requests)
        local = self._no_ids() if route is None else route.local
        if team is None or not any(request and request.flag for request in requests):
            asked = self._send(team, local, counts)
            return self._send(team, table.index_select(0, asked), _transposed(counts))

        mine = requests[self.rank]
        cache = self.cache if mine is not None and mine.flag else None
        slots, prints = torch.full_like(local, -1), local.new_zeros((len(local), 2))
        if cache is not None and route is not None:
            slots, prints = cache.find(route.ids, table)
        asked = self._send(team, torch.cat([local[:, None], slots[:, None], prints], 1), counts)
        rows, counts = table.index_select(0, asked[:, 0]), _transposed(counts)
        must_go = (asked[:, 1] < 0) | (fingerprints(rows) != asked[:, 2:]).any(1)
        was_sent = self._send(team, must_go, counts)
        counts = team.exchange("checking cached rows", [int(part.sum()) for part in must_go.split(counts[self.rank])])
        sent = self._send(team, rows[must_go], counts)
        if cache is None or route is None:
            return sent
        return cache.complete(route.ids, slots, was_sent, sent, route.owners != self.rank)

    def _write(self, team: Team | None, requests: Requests, local: Tensor, rows: Tensor) -> None:
        counts = _matrix(requests)
        sizes = _transposed(counts)[self.rank]
        local, rows = self._send(team, local, counts), self._send(team, rows, counts)
        for places, values in zip(local.split(sizes), rows.split(sizes), strict=True):  # so the highest rank wins
            self.weight.detach().index_copy_(0, places, values)

    def _gradient(self, team: Team | None, requests: Requests, local: Tensor, rows: Tensor) -> Tensor | None:
        if not any(request and request.flag for request in requests):
            return None
        counts = _matrix(requests)
        local, rows = self._send(team, local, counts), self._send(team, rows, counts)
        if self.sparse:
            return torch.sparse_coo_tensor(local[None], rows, self.weight.shape, check_invariants=False)
        gradient, sizes = _zeros_like(self.weight), _transposed(counts)[self.rank]
        for places, values in zip(local.split(sizes), rows.split(sizes), strict=True):  # in a fixed order on a GPU too
            gradient.index_add_(0, places, values)
        return gradient

    def _whole(self, team: Team | None, requests: Requests) -> Tensor:
        assert team is not None
        return assemble(team, self.partition, self.weight, [bool(request and request.flag) for request in requests])

    def _compare(self, team: Team | None, _: Requests) -> None:
        assert team is not None
        self.may_repeat, first = False, self.weight.detach()[:_COMPARED_ROWS].cpu().contiguous()
        counts = [min(count, _COMPARED_ROWS) for count in self.partition.counts]
        parts = team.transport(first.device).gather(first, counts).split(counts)
        # The first row may be padding.
        rows = [part[1:] for part in parts if len(part) == _COMPARED_ROWS]
        if len(rows) > 1 and torch.equal(rows[0], rows[1]) and len(rows[0].real.unique(dim=0)) == len(rows[0]):
            raise ValueError(
                f"The DistEmbedding '{self.key}' starts with the same rows on different ranks: once the process group "
                "exists, nn.init draws only this rank's rows. Scale the standard normal values, as in "
                "table.weight.data.mul_(0.02), or use table.load_from_global_tensor."
            )

    def _send(self, team: Team | None, rows: Tensor, counts: list[list[int]]) -> Tensor:
        if team is None:
            return rows
        transport = team.transport(rows.device, gloo_only=self.backend == "gloo")
        if self.backend not in ("auto", transport.name):
            raise ValueError(f"This DistEmbedding has backend={self.backend!r}, but the job runs on {transport.name}.")
        return transport.all_to_all(rows.contiguous(), counts)

    def _no_ids(self) -> Tensor:
        return self.weight.new_empty(0, dtype=torch.long)

    def _serve_write(self, team: Team, requests: Requests) -> None:
        self._write(team, requests, self._no_ids(), self.weight[:0])

    def _serve_gradient(self, team: Team, requests: Requests) -> None:
        if (gradient := self._gradient(team, requests, self._no_ids(), self.weight[:0])) is not None:
            self.weight.backward(gradient)  # rather than adding to `grad`, so that the parameter's hooks run


def split_tables() -> dict[int, Shard]:
    """All of this process, by the id of their weight."""
    return {id(shard.weight): shard for shard in _SHARDS.values()}


def _zeros_like(weight: Tensor) -> Tensor:
    """NumPy asks for huge pages, so a fresh gradient costs a page fault for every 2 MiB and not every 4 KiB."""
    if not weight.is_cpu or not weight.numel():
        return torch.zeros_like(weight)
    return torch.from_numpy(np.empty(weight.nbytes, np.uint8)).view(weight.dtype).view(weight.shape).zero_()


def _parse(call: str, facts: list[Any]) -> Requests:
    requests = [None if fields is None else _Request(*fields) for fields in facts]
    key = next(request.key for request in requests if request)
    raise_first(f"In {call}" + (f" ({key})" if key else ""), [request and request.problem for request in requests])
    return requests


def _matrix(requests: Requests) -> list[list[int]]:
    return [request.counts if request else [0] * len(requests) for request in requests]


def _transposed(counts: list[list[int]]) -> list[list[int]]:
    return [list(column) for column in zip(*counts, strict=True)]


def _serve(call: str, finish: Callable[..., object], team: Team, facts: list[Any]) -> None:
    requests = _parse(call, facts)
    key = next(request.key for request in requests if request)
    if key not in _SHARDS:
        team.monitor.fail(f"rank {team.rank} was asked for rows of the DistEmbedding '{key}', which it does not have.")
    finish(_SHARDS[key], team, requests)


for _call, _finish in (
    (_READ, Shard._read),
    (_WRITE, Shard._serve_write),
    (_GRADIENT, Shard._serve_gradient),
    (_ASSEMBLE, Shard._whole),
    (_COMPARE, Shard._compare),
):
    Team.stand_ins[_call] = partial(_serve, _call, _finish)
Team.requests |= {_READ, _ASSEMBLE, _COMPARE}
Team.gradient_requests |= {_GRADIENT}
