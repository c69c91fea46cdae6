"""One rank's rows of a table, and the exchanges that read them, write them and bring them their gradient."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ddpx.comm.agree import Explain, Problem, raise_first
from lightning_ddpx.comm.calls import Answers, Call, Filler, Idle, Request, StandIn, Turn
from lightning_ddpx.comm.control import add_requester
from lightning_ddpx.comm.groups import ALONE, world_team
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sharding.assembly import assemble, wants_whole_tables
from lightning_ddpx.sharding.cache import RowCache, fingerprints
from lightning_ddpx.sharding.host import moved
from lightning_ddpx.sharding.partition import Partition
from lightning_ddpx.sharding.problems import bad_input
from lightning_ddpx.sharding.route import Route

_COMPARED_ROWS = 4
_SHARDS: "weakref.WeakValueDictionary[str, Shard]" = weakref.WeakValueDictionary()
_USES: Counter[str] = Counter()
_ON_EVERY_RANK = "Each rank holds some rows of the table, so call state_dict() on every rank, and then save it on one."


class _Ask(NamedTuple):
    """What a rank says in a call on a table, whose key is the call's detail."""

    counts: list[int]  # of ids, for each owner
    problem: Problem | None = None
    uses_cache: bool = False
    wants_whole: bool = False


Asks = Answers[_Ask]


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
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.key:  # a copy is another table
            _USES[self.key] += 1
            self.key += f", copy {_USES[self.key]}"
            self._register()

    def team(self) -> Team:
        if not self.is_split:
            return ALONE
        team, size = world_team(), len(self.partition.counts)
        if (team.rank, team.size) != (self.rank, size):
            raise RuntimeError(
                f"This DistEmbedding holds the rows of rank {self.rank} of {size}, and that process group is gone. "
                "Save its state_dict while all ranks are running, and load that into a new table."
            )
        return team

    def bad_input_to(self, call: Call[_Ask]) -> Explain:
        return bad_input(self.team(), f"In {call.name} ({self.key})")

    def read(self, route: Route | None, problem: Problem | None, cached: bool) -> Tensor:
        """The rows of the route's distinct ids."""
        team = self.team()
        if self.may_repeat:
            self._compare(team, self._ask(team, _COMPARE, _Ask([], problem)))
        asks = self._ask(team, READ, _Ask(route.counts if route else [], problem, uses_cache=cached))
        return self._read(team, asks, route)

    def write(self, route: Route | None, problem: Problem | None, rows: Tensor | None) -> None:
        team = self.team()
        asks = self._ask(team, WRITE, _Ask(route.counts if route else [], problem))
        assert route is not None and rows is not None
        if self.rank in asks.facts:
            self._write(team, asks, route.local, rows)
        else:
            self._serve_write(team, asks)

    def gradient(self, route: Route, gradient: Tensor) -> Tensor | None:
        """From the gradient of this rank's lookup, that of its own rows: the mean over the contributors."""
        team = self.team()
        if team.overlapping is not None:
            team.overlapping.join_backward()
        asks = self._ask(team, _GRADIENT, _Ask(route.counts_without_padding()))
        local, rows = route.without_padding(route.local), route.without_padding(gradient)
        if self.rank not in asks.facts:
            local, rows = local[:0], rows[:0]
        return self._gradient(team, asks, local, rows / team.step.divisor)

    def whole(self) -> Tensor:
        team = self.team()
        try:
            return self._whole(team, self._ask(team, _ASSEMBLE, _Ask([], wants_whole=wants_whole_tables())))
        except RankError as error:
            raise RankError(f"{error}\n{_ON_EVERY_RANK}") from None

    def _register(self) -> None:
        _SHARDS[self.key] = self
        add_requester(self)

    def _ask(self, team: Team, call: Call[_Ask], mine: _Ask) -> Asks:
        return _checked(team.exchange(call, mine, self.key))

    def _read(self, team: Team, asks: Asks, route: Route | None = None) -> Tensor:
        if team.size > 1 and any(ask.uses_cache for ask in asks.values()):
            return self._read_with_caches(team, asks, route)
        counts = _matrix(team, asks)
        asked = self._send(team, self._no_ids() if route is None else route.local, counts)
        return self._send(team, self.weight.detach().index_select(0, asked), _transposed(counts))

    def _read_with_caches(self, team: Team, asks: Asks, route: Route | None) -> Tensor:
        table, counts = self.weight.detach(), _matrix(team, asks)
        cache = self.cache if route is not None and asks.facts[self.rank].uses_cache else None
        local = self._no_ids() if route is None else route.local
        slots, prints = torch.full_like(local, -1), local.new_zeros((len(local), 2))
        if cache is not None and route is not None:
            slots, prints = cache.find(route.positions, table)
        asked = self._send(team, torch.cat([local[:, None], slots[:, None], prints], 1), counts)

        rows, counts = table.index_select(0, asked[:, 0]), _transposed(counts)
        must_go = (asked[:, 1] < 0) | (fingerprints(rows) != asked[:, 2:]).any(1)
        was_sent = self._send(team, must_go, counts)
        going = [int(part.sum()) for part in must_go.split(counts[self.rank])]
        sent = self._send(team, rows[must_go], team.exchange(_CHANGED_ROWS, going).values())
        if cache is None or route is None:
            return sent
        return cache.complete(route.positions, slots, was_sent, sent, route.owners != self.rank)

    def _write(self, team: Team, asks: Asks, local: Tensor, rows: Tensor) -> None:
        counts = _matrix(team, asks)
        sizes = _transposed(counts)[self.rank]
        local, rows = self._send(team, local, counts), self._send(team, rows, counts)
        for places, values in zip(local.split(sizes), rows.split(sizes), strict=True):  # so the highest rank wins
            self.weight.detach().index_copy_(0, places, values)

    def _gradient(self, team: Team, asks: Asks, local: Tensor, rows: Tensor) -> Tensor | None:
        if not asks.facts:  # only fillers have looked up
            return None
        counts = _matrix(team, asks)
        local, rows = self._send(team, local, counts), self._send(team, rows, counts)
        if self.sparse:
            return torch.sparse_coo_tensor(local[None], rows, self.weight.shape, check_invariants=False)
        gradient, sizes = _zeros_like(self.weight), _transposed(counts)[self.rank]
        for places, values in zip(local.split(sizes), rows.split(sizes), strict=True):  # in a fixed order on a GPU too
            gradient.index_add_(0, places, values)
        return gradient

    def _whole(self, team: Team, asks: Asks) -> Tensor:
        wanted = [rank in asks.facts and asks.facts[rank].wants_whole for rank in range(team.size)]
        return assemble(team, self.partition, self.weight, wanted)

    def _compare(self, team: Team, _: Asks) -> None:
        self.may_repeat = False
        first = self.weight.detach()[:_COMPARED_ROWS].cpu().contiguous()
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

    def _send(self, team: Team, rows: Tensor, counts: list[list[int]]) -> Tensor:
        if self.backend == "nccl" and rows.is_cpu and team.size > 1:  # NCCL reads only a GPU's memory
            on_gpu = moved(rows.contiguous(), torch.device("cuda", torch.cuda.current_device()))
            return moved(self._send(team, on_gpu, counts), rows.device)
        transport = team.transport(rows.device, self.backend)
        if self.backend not in ("auto", transport.name):
            raise ValueError(f"This DistEmbedding has backend={self.backend!r}, but the job runs on {transport.name}.")
        return transport.all_to_all(rows.contiguous(), counts)

    def _no_ids(self) -> Tensor:
        return self.weight.new_empty(0, dtype=torch.long)

    def _serve_write(self, team: Team, asks: Asks) -> None:
        self._write(team, asks, self._no_ids(), self.weight[:0])

    def _serve_gradient(self, team: Team, asks: Asks) -> None:
        if (gradient := self._gradient(team, asks, self._no_ids(), self.weight[:0])) is not None:
            self.weight.backward(gradient)  # rather than adding to `grad`, so that the parameter's hooks run


def split_tables() -> dict[int, Shard]:
    """All of this process, by the id of their weight."""
    return {id(shard.weight): shard for shard in _SHARDS.values()}


def _zeros_like(weight: Tensor) -> Tensor:
    """NumPy asks for huge pages, so a fresh gradient costs a page fault for every 2 MiB and not every 4 KiB."""
    if not weight.is_cpu or not weight.numel():
        return torch.zeros_like(weight)
    return torch.from_numpy(np.empty(weight.nbytes, np.uint8)).view(weight.dtype).view(weight.shape).zero_()


def _checked(asks: Asks) -> Asks:
    raise_first(ask.problem for ask in asks.with_fillers.values())
    return asks


def _matrix(team: Team, asks: Asks) -> list[list[int]]:
    """How many ids each rank sends to each."""
    return [asks.facts[rank].counts if rank in asks.facts else [0] * team.size for rank in range(team.size)]


def _transposed(counts: list[list[int]]) -> list[list[int]]:
    return [list(column) for column in zip(*counts, strict=True)]


def _serving(finish: Callable[[Shard, Team, Asks], object]) -> Callable[[Team, Asks], None]:
    def serve(team: Team, asks: Asks) -> None:
        shard = _SHARDS.get(str(asks.detail))
        if shard is None:
            team.fail(f"rank {team.rank} was asked for rows of the DistEmbedding '{asks.detail}', which it lacks.")
        finish(shard, team, _checked(asks))

    return serve


READ = Call(
    "a DistEmbedding lookup",
    filler=Filler.COUNTS,  # it needs rows to run its step
    idle=Request(_serving(Shard._read), Turn.READ),
    facts=_Ask,
)
WRITE = Call(
    "a write to a DistEmbedding", filler=Filler.LEFT_OUT, idle=StandIn(_serving(Shard._serve_write)), facts=_Ask
)
_GRADIENT = Call(
    f"the backward of {READ.name}",
    filler=Filler.LEFT_OUT,
    idle=Request(_serving(Shard._serve_gradient), Turn.GRADIENT),
    facts=_Ask,
)
_ASSEMBLE = Call(
    "a DistEmbedding's state_dict", filler=Filler.COUNTS, idle=Request(_serving(Shard._whole), Turn.READ), facts=_Ask
)
_COMPARE = Call(
    "a DistEmbedding's first lookup",
    filler=Filler.COUNTS,
    idle=Request(_serving(Shard._compare), Turn.READ),
    facts=_Ask,
)
_CHANGED_ROWS: Call[list[int]] = Call("checking cached rows", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
