"""This rank's pairs as part of the global batch: checked on every rank, normalised, and told apart by ids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddpx.comm.collectives import Agreement, Spec, all_gather, all_reduce
from lightning_ddpx.comm.gather import add_up, average_gradient, gather
from lightning_ddpx.comm.team import Team
from lightning_ddpx.contrastive.tiles import Ids

_CALL = "a contrastive loss or metric"


class _Facts(NamedTuple):
    problem: str | None
    shape: tuple[int, ...] = (0, 0)
    double: bool = False
    has_groups: bool = False
    has_negatives: bool = False
    counts: bool = True


class Pairs:
    """`a` and `b` hold unit rows of float32 or float64, sorted by group. All ranks build it together."""

    def __init__(self, name: str, team: Team | None, a: Tensor, b: Tensor, groups: Any, negatives: Any = None) -> None:
        self.team = team
        mine = _inspect(a, b, groups, negatives)._replace(counts=team is None or not team.is_filler)
        self._facts = [mine] if team is None else _share(team, name, mine)
        _check(name, self._facts)
        present = [facts for facts in self._facts if facts is not None]
        rank = 0 if team is None else team.rank
        counts = [facts.shape[0] if facts and facts.counts else 0 for facts in self._facts]
        self.total, self._own = sum(counts), slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        self.dtype = torch.float64 if any(facts.double for facts in present) else torch.float32

        if a.shape == (0, 0):  # a metric that saw nothing on this rank
            a = b = a.new_empty(0, max(facts.shape[1] for facts in present))
        a, b = a[: counts[rank]], b[: counts[rank]]
        self._order: Tensor | None = None
        if any(facts.has_groups for facts in present):
            groups = torch.empty(0) if groups is None else groups[: counts[rank]]
            groups, order = groups.to(a.device, torch.int64).sort(stable=True)
            a, b = a[order], b[order]
            everyones, self._order = (groups if team is None else all_gather(team, groups)[0]).sort(stable=True)
            self.ids = Ids(groups, everyones)
        else:
            everyones = torch.arange(self.total, device=a.device)
            self.ids = Ids(everyones[self._own], everyones)
        self.a, self.b = normalize(a.to(self.dtype)), normalize(b.to(self.dtype))

        self.negatives: Tensor | None = None
        if any(facts.has_negatives for facts in present):
            negatives = self.b[:0] if negatives is None else normalize(negatives.flatten(0, -2).to(self.dtype))
            self.negatives = negatives if team is None else gather(team, negatives)[0]

    def columns(self, rows: Tensor) -> Tensor:
        """Every rank's `rows`, in the order of `ids.columns`."""
        gathered = rows if self.team is None else gather(self.team, rows)[0]
        return gathered if self._order is None or self.team is None else gathered.index_select(0, self._order)

    def own(self, by_column: Tensor) -> Tensor:
        """The entries that belong to this rank's rows."""
        return by_column[self._own] if self._order is None else by_column[self._order.argsort()[self._own]]

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor if self.team is None else add_up(self.team, tensor)

    def log_sum(self, logs: Tensor) -> Tensor:
        """log(sum(exp(logs))) over the ranks."""
        if self.team is None:
            return logs
        largest = all_reduce(self.team, logs.detach(), "max")[0]
        return self.sum((logs - largest).exp()).log() + largest

    def replicated(self, scalars: Tensor) -> Tensor:
        """The loss's own parameters. Each rank gets their whole gradient, so they are right outside a wrapper too."""
        if self.team is None or not (scalars.requires_grad and torch.is_grad_enabled()):
            return scalars
        specs = [facts and Spec((), "", "", facts.counts, needs_grad=True) for facts in self._facts]
        return average_gradient(Agreement(self.team, specs), scalars)  # type: ignore[arg-type]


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


def _inspect(a: Any, b: Any, groups: Any, negatives: Any) -> _Facts:
    if problem := find_problem(a, b, groups, negatives):
        return _Facts(problem)
    double = torch.float64 in (a.dtype, b.dtype)
    return _Facts(None, tuple(a.shape), double, groups is not None, negatives is not None)


def _share(team: Team, name: str, mine: _Facts) -> list[Any]:
    return [facts and _Facts(*facts) for facts in team.exchange(_CALL, tuple(mine), name)]


def _check(name: str, everyones: list[Any]) -> None:
    present = [(rank, facts) for rank, facts in enumerate(everyones) if facts is not None]
    for rank, facts in present:
        if facts.problem:
            raise ValueError(f"{name}: rank {rank} passed {facts.problem}.")
    shaped = [(rank, facts) for rank, facts in present if facts.shape != (0, 0)]
    for rank, facts in shaped[1:]:
        if facts.shape[1] != shaped[0][1].shape[1]:
            raise ValueError(
                f"{name}: rank {shaped[0][0]} has views of shape {shaped[0][1].shape} but rank {rank} has "
                f"{facts.shape}. Only the number of rows may differ."
            )
    grouped = [rank for rank, facts in present if facts.has_groups]
    for rank, facts in present:
        if grouped and facts.shape[0] and not facts.has_groups:
            raise ValueError(f"{name}: rank {grouped[0]} passed groups but rank {rank} did not.")


def _describe(value: Any) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__


Team.stand_ins[_CALL] = lambda team, facts: _check(_CALL, [one and _Facts(*one) for one in facts])
