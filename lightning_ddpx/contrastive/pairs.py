"""This rank's pairs as part of the global batch: checked on every rank, normalised, and told apart by ids."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_ddpx.comm.calls import Answers, Call, Filler, StandIn
from lightning_ddpx.comm.collectives import TensorCall, combine, gather_rows
from lightning_ddpx.comm.gather import add_up, average_gradient, gather
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.contrastive.arguments import NO_SHAPE, Arguments, Views, check, describe
from lightning_ddpx.contrastive.order import Place, order_of
from lightning_ddpx.contrastive.precision import Precision
from lightning_ddpx.contrastive.tiles import Diagonal, Ids

_GATHERING_RANKS = 16  # up to here, one gather of every rank's sums for all columns is cheaper than two reductions


def _check(team: Team, answers: Answers[Views]) -> None:
    name, places = str(answers.detail), {rank: views.place for rank, views in answers.distinct.items()}
    order_of(team).check(name, places)
    check(name, answers.distinct)


_PAIRS = Call("a contrastive loss or metric", filler=Filler.LEFT_OUT, idle=StandIn(_check), facts=Views)
_GROUPS = TensorCall("gathering the groups of pairs", filler=Filler.LEFT_OUT, idle=gather_rows, ragged=True)
_LARGEST = TensorCall("finding each column's largest sum", filler=Filler.LEFT_OUT, idle=combine)


class Pairs:
    """`a` and `b` hold unit rows of float32 or float64, sorted by group. All ranks build it together.

    That takes one round. If it shows that all are active and alike, a loss's transfers need none.

    Args:
        scalars: A loss's own parameters. A metric has none.
        may_read: Whether the host may wait for a GPU, to compare the shared negatives.
    """

    labels: Tensor  # of all ranks' rows, if the loss takes any
    wrong_answers: list[Tensor]  # blocks of unit rows: all ranks' negatives, and the shared ones

    def __init__(
        self,
        name: str,
        team: Team,
        arguments: Arguments,
        place: Place,
        scalars: Sequence[Tensor] = (),
        may_read: bool = False,
    ) -> None:
        compares = team.size > 1 and (may_read or getattr(arguments.shared_negatives, "is_cpu", False))
        mine = describe(f"{name}: rank {team.rank}", arguments, scalars, place, compares)
        answers = team.exchange(_PAIRS, mine, name)
        _check(team, answers)
        everyones = answers.distinct.values()
        counts = [answers.facts[rank].shape[0] if rank in answers.facts else 0 for rank in range(team.size)]
        start, count = sum(counts[: team.rank]), counts[team.rank]
        self.team, self.total = team, sum(counts)
        self.is_called_by_all = len(answers.with_fillers) == team.size
        self.dtype = torch.float64 if any(views.is_double for views in everyones) else torch.float32
        self._own = slice(start, start + count)
        self._holders = len(answers.facts)
        self._counts = counts
        self._name = name
        self._are_alike = (
            bool(scalars) and self._holders == team.size > 1 and len({one.kinds for one in everyones}) == 1
        )
        self._last_done: str | None = None  # the transfer, unless a later one has begun
        with self.answering_for_errors():
            self._arrange(answers, arguments)
            self._collect_wrong_answers(answers, arguments)

    def _arrange(self, answers: Answers[Views], arguments: Arguments) -> None:
        a, b, everyones = arguments.a, arguments.b, answers.distinct.values()
        start, count = self._own.start, self._counts[self.team.rank]
        if a.shape == NO_SHAPE:
            a = b = a.new_empty(0, max(views.shape[1] for views in everyones))
        a, b = a[:count], b[:count]
        self._order: Tensor | None = None  # of all ranks' rows, each rank's sorted already
        if any(views.has_groups for views in everyones):
            groups = torch.empty(0) if arguments.groups is None else arguments.groups[:count]
            groups, order = groups.to(a.device, torch.int64, non_blocking=a.is_cuda).sort(stable=True)
            a, b = a[order], b[order]
            all_groups, self._order = self._gather_integers(groups).sort(stable=True)
            self.ids = Ids(groups, all_groups)
        else:
            numbers = torch.arange(self.total, device=a.device)
            self.ids = Ids(numbers[self._own], numbers, Diagonal(start))
        if arguments.labels is not None:
            labels = arguments.labels[:count].to(a.device, torch.int64, non_blocking=a.is_cuda)
            self.labels = self._gather_integers(labels)
        self.a = normalize(a.to(self.dtype))
        self.b = self.a if arguments.b is arguments.a else normalize(b.to(self.dtype))
        self.precision = Precision.asked_for(self.a)

    def _collect_wrong_answers(self, answers: Answers[Views], arguments: Arguments) -> None:
        def unit_rows(tensor: Tensor) -> Tensor:
            return normalize(tensor.flatten(0, -2).to(self.dtype))

        self.wrong_answers = []
        if any(views.negatives is not None for views in answers.distinct.values()):
            mine = self.b[:0] if arguments.negatives is None else unit_rows(arguments.negatives)
            self.wrong_answers.append(self._gather(mine, [views.negatives or 0 for views in answers.values()]))
        # Like a weight of the model, these get the gradient of this rank's rows, and the wrapper brings in the others'.
        if arguments.shared_negatives is not None:
            self.wrong_answers.append(unit_rows(arguments.shared_negatives))

    @contextlib.contextmanager
    def answering_for_errors(self, has_log_sum: bool = False) -> Iterator[None]:
        """The others count on this rank's transfers, also if its step catches an error, such as a lack of memory."""
        try:
            yield
        except Exception as error:
            if not self._are_alike or isinstance(error, RankError) or self._last_done == "sum":
                raise
            if self._last_done is None:  # nothing could stand for its rows
                self.team.fail(f"rank {self.team.rank} raised {error!r} before {self._name} had shared its rows.")
            if has_log_sum and self._last_done == "columns":
                self.log_sum(self.a.new_full((self.total,), -math.inf))
            self.sum(self.a.new_zeros(()))
            raise

    def columns(self, rows: Tensor) -> Tensor:
        """Every rank's `rows`, in the order of `ids.columns`."""
        gathered = self._gather(rows, self._counts)
        self._last_done = "columns"
        if self._order is None or self.team.size == 1:
            return gathered
        return gathered.index_select(0, self._order)

    def own(self, by_column: Tensor) -> Tensor:
        """The entries that belong to this rank's rows."""
        return by_column[self._own] if self._order is None else by_column[self._order.argsort()[self._own]]

    def sum(self, tensor: Tensor) -> Tensor:
        self._last_done = None
        total = add_up(self.team, tensor, self._are_alike)
        self._last_done = "sum"
        return total

    def log_sum(self, logs: Tensor) -> Tensor:
        """log(sum(exp(logs))) over the ranks."""
        if self.team.size == 1:
            return logs
        self._last_done = None
        if self.team.size <= _GATHERING_RANKS:
            total = self._gather(logs[None], [1] * self.team.size).logsumexp(0)
        else:
            enter = _LARGEST.assume if self._are_alike else _LARGEST.announce
            largest = combine(enter(self.team, logs.detach(), "max"), logs)
            total = add_up(self.team, (logs - largest).exp(), self._are_alike).log() + largest
        self._last_done = "log_sum"
        return total

    def replicated(self, scalars: Tensor) -> Tensor:
        """The loss's own parameters. Each rank gets their whole gradient, so they are right outside a wrapper too."""
        return average_gradient(self.team, scalars, self._holders)

    def _gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        return gather(self.team, rows, counts if self._are_alike else None)

    def _gather_integers(self, values: Tensor) -> Tensor:
        team, counts = self.team, self._counts
        agreed = _GROUPS.assume(team, values, counts=counts) if self._are_alike else _GROUPS.announce(team, values)
        return gather_rows(agreed, values)


def normalize(rows: Tensor) -> Tensor:
    return rows / divisors(rows)


def divisors(rows: Tensor) -> Tensor:
    """[rows, 1]: their lengths, but 1 for a zero row. Dividing that by a tiny epsilon would give a gradient of 1e12."""
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return lengths.masked_fill(lengths <= 1e-12, 1)
