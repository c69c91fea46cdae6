"""This rank's pairs as part of the global batch: checked on every rank, normalised, and told apart by ids."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddpx.comm.agree import Problem, first_difference, raise_first
from lightning_ddpx.comm.calls import Answers, Call, Filler, StandIn
from lightning_ddpx.comm.collectives import TensorCall, combine, gather_rows
from lightning_ddpx.comm.gather import add_up, average_gradient, gather
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.contrastive.precision import Precision
from lightning_ddpx.contrastive.tiles import Diagonal, Ids

_NO_SHAPE = (0, 0)  # of a metric that saw nothing on its rank
_GATHERING_RANKS = 16  # up to here, one gather of every rank's sums for all columns is cheaper than two reductions


class _Views(NamedTuple):
    """What a rank says about its arguments."""

    problem: Problem | None
    shape: tuple[int, ...] = _NO_SHAPE
    is_double: bool = False
    has_groups: bool = False
    negatives: int | None = None  # how many
    kinds: tuple[Any, ...] = ()  # the device, and which tensors need a gradient


def _check(team: Team, answers: Answers[_Views]) -> None:
    name, everyones = answers.detail, answers.distinct
    raise_first(views.problem for views in everyones.values())
    shapes = {rank: views.shape for rank, views in everyones.items() if views.shape != _NO_SHAPE}
    if difference := first_difference(shapes, key=lambda shape: shape[1]):
        raise ValueError(
            f"{name}: rank {difference.first_rank} has views of shape {difference.first} but rank {difference.rank} "
            f"has {difference.other}. Only the number of rows may differ."
        )
    grouped = [rank for rank, views in everyones.items() if views.has_groups]
    ungrouped = [rank for rank, views in everyones.items() if views.shape[0] and not views.has_groups]
    if grouped and ungrouped:
        raise ValueError(f"{name}: rank {grouped[0]} passed groups but rank {ungrouped[0]} did not.")


_PAIRS = Call("a contrastive loss or metric", filler=Filler.LEFT_OUT, idle=StandIn(_check), facts=_Views)
_GROUPS = TensorCall("gathering the groups of pairs", filler=Filler.LEFT_OUT, idle=gather_rows, ragged=True)
_LARGEST = TensorCall("finding each column's largest sum", filler=Filler.LEFT_OUT, idle=combine)


class Pairs:
    """`a` and `b` hold unit rows of float32 or float64, sorted by group. All ranks build it together.

    That takes one round. If it shows that all are active and alike, a loss's transfers need none.

    Args:
        scalars: A loss's own parameters. A metric has none.
    """

    def __init__(
        self, name: str, team: Team, scalars: Sequence[Tensor], a: Tensor, b: Tensor, groups: Any, negatives: Any = None
    ) -> None:
        answers = team.exchange(_PAIRS, _inspect(f"{name}: rank {team.rank}", a, b, groups, negatives, scalars), name)
        _check(team, answers)
        everyones = answers.distinct.values()
        counts = [answers.facts[rank].shape[0] if rank in answers.facts else 0 for rank in range(team.size)]
        start, count = sum(counts[: team.rank]), counts[team.rank]
        self.team, self.total = team, sum(counts)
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
            self._arrange(answers, a, b, groups, negatives)

    def _arrange(self, answers: Answers[_Views], a: Tensor, b: Tensor, groups: Any, negatives: Any) -> None:
        team, counts, everyones = self.team, self._counts, answers.distinct.values()
        start, count = self._own.start, counts[team.rank]
        if a.shape == _NO_SHAPE:
            a = b = a.new_empty(0, max(views.shape[1] for views in everyones))
        a, b = a[:count], b[:count]
        self._order: Tensor | None = None  # of all ranks' rows, each rank's sorted already
        if any(views.has_groups for views in everyones):
            groups = torch.empty(0) if groups is None else groups[:count]
            groups, order = groups.to(a.device, torch.int64, non_blocking=a.is_cuda).sort(stable=True)
            a, b = a[order], b[order]
            agreed = _GROUPS.assume(team, groups, counts=counts) if self._are_alike else _GROUPS.announce(team, groups)
            all_groups, self._order = gather_rows(agreed, groups).sort(stable=True)
            self.ids = Ids(groups, all_groups)
        else:
            numbers = torch.arange(self.total, device=a.device)
            self.ids = Ids(numbers[self._own], numbers, Diagonal(start))
        self.a, self.b = normalize(a.to(self.dtype)), normalize(b.to(self.dtype))
        self.precision = Precision.asked_for(self.a)

        self.negatives: Tensor | None = None
        if any(views.negatives is not None for views in everyones):
            negatives = self.b[:0] if negatives is None else normalize(negatives.flatten(0, -2).to(self.dtype))
            self.negatives = self._gather(negatives, [views.negatives or 0 for views in answers.values()])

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


def normalize(rows: Tensor) -> Tensor:
    """A zero row stays zero. Dividing it by a tiny epsilon would give it a gradient of 1e12."""
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows / lengths.masked_fill(lengths <= 1e-12, 1)


def find_problem(a: Any, b: Any, groups: Any, negatives: Any = None) -> str | None:
    if not all(isinstance(view, Tensor) and view.is_floating_point() for view in (a, b)):
        return f"views of type {_describe(a)} and {_describe(b)}, but floating-point tensors are needed"
    if a.dim() != 2 or a.shape != b.shape:
        return f"views of shape {tuple(a.shape)} and {tuple(b.shape)}, but both must be (rows, width) alike"
    if groups is not None:
        if not isinstance(groups, Tensor) or groups.is_floating_point() or groups.is_complex():
            return f"groups of type {_describe(groups)}, but a tensor of integers is needed"
        if groups.shape != (len(a),):
            return f"groups of shape {tuple(groups.shape)} for views of shape {tuple(a.shape)}; it needs one id a row"
    if negatives is not None:
        if not (isinstance(negatives, Tensor) and negatives.is_floating_point()):
            return f"negatives of type {_describe(negatives)}, but a floating-point tensor is needed"
        if negatives.dim() < 2 or negatives.shape[-1] != a.shape[1]:
            return f"negatives of shape {tuple(negatives.shape)} for views of shape {tuple(a.shape)}; widths must match"
    return None


def _inspect(who: str, a: Any, b: Any, groups: Any, negatives: Any, scalars: Sequence[Tensor]) -> _Views:
    if problem := find_problem(a, b, groups, negatives):
        return _Views(Problem(ValueError, f"{who} passed {problem}."))
    is_double = torch.float64 in (a.dtype, b.dtype)
    tensors = [one for one in (a, b, negatives, *scalars) if one is not None]
    kinds = torch.is_grad_enabled(), *((one.device.type, one.requires_grad) for one in tensors)
    count = None if negatives is None else negatives.shape[:-1].numel()
    return _Views(None, tuple(a.shape), is_double, groups is not None, count, kinds)


def _describe(value: Any) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__
