"""Retrieval over a whole split, and two measures that reveal collapse."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.contrastive.arguments import Arguments, find_problem
from lightning_ddpx.contrastive.kernels import log_sum_exp_by_row
from lightning_ddpx.contrastive.pairs import Pairs
from lightning_ddpx.contrastive.precision import Precision, may_round_products
from lightning_ddpx.contrastive.ranking import RankingMetric
from lightning_ddpx.contrastive.tiles import tiles


class RetrievalMetrics(RankingMetric):
    """How well each row finds its partner among the rows of every update, on every rank.

    `compute` returns, for each k, `recall_at_k`, and `mrr`: each as the mean of both directions, and with the suffixes
    `_a_to_b` and `_b_to_a`. Ties count against the model, and other rows of the same group do not compete.

    `alignment` is the mean squared distance between partners, and `uniformity` is log(mean(exp(-2 * squared distance)))
    between rows of different groups, averaged over the two views (Wang and Isola, arXiv:2005.10242). Lower is better
    for both. A uniformity near 0 means collapse.
    """

    a: list[Tensor]
    b: list[Tensor]
    groups: list[Tensor]

    def __init__(self, ks: Sequence[int] = (1, 5, 10), **kwargs: Any) -> None:
        super().__init__(ks, **kwargs)
        for name in ("a", "b", "groups"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, a: Tensor, b: Tensor, groups: Tensor | None = None) -> None:
        if problem := find_problem(Arguments(a, b, groups)):
            raise ValueError(f"RetrievalMetrics.update was passed {problem}.")
        if self.a and a.shape[1] != self.a[0].shape[1]:
            raise ValueError(f"RetrievalMetrics.update was passed width {a.shape[1]} after width {self.a[0].shape[1]}.")
        self.a.append(a.detach().clone())
        self.b.append(b.detach().clone())
        if groups is not None:
            self.groups.append(groups.to(a.device, torch.int64, copy=True))

    @torch.no_grad()
    def compute(self) -> dict[str, Tensor]:
        a, b = (torch.cat(view) if view else torch.empty(0, 0, device=self.device) for view in (self.a, self.b))
        arguments = Arguments(a, b, torch.cat(self.groups) if self.groups else None)
        pairs = Pairs("RetrievalMetrics", self._team(), arguments, self._place())
        with torch.autocast(a.device.type, enabled=False):
            columns_a, columns_b = pairs.columns(pairs.a), pairs.columns(pairs.b)
            sums = {"alignment": (pairs.a - pairs.b).square().sum()}
            for direction, places in zip(("a_to_b", "b_to_a"), _places(pairs, columns_b), strict=True):
                sums |= {f"recall_at_{k}_{direction}": (places <= k).sum().to(pairs.dtype) for k in self.ks}
                sums[f"mrr_{direction}"] = places.to(pairs.dtype).reciprocal().sum()
            scores = dict(zip(sums, pairs.sum(torch.stack(list(sums.values()))) / pairs.total, strict=True))
            for name in [*(f"recall_at_{k}" for k in self.ks), "mrr"]:
                scores[name] = (scores[f"{name}_a_to_b"] + scores[f"{name}_b_to_a"]) / 2
            scores["uniformity"] = (_uniformity(pairs, pairs.a, columns_a) + _uniformity(pairs, pairs.b, columns_b)) / 2
        return dict(sorted(scores.items()))


def _places(pairs: Pairs, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The place, from 1, at which each of this rank's rows of `a`, and of `b`, finds its partner."""
    rows, columns = _unroundable(pairs.a), _unroundable(columns)
    # Equal products can differ in their last bits, with their position in a tile. Those are ties too.
    to_beat = (rows * pairs.b).sum(1) - 16 * torch.finfo(pairs.dtype).eps
    to_beat = to_beat.to(pairs.dtype)  # ranks may differ in their settings, but not in what they send
    to_beat_by_column = pairs.columns(to_beat)
    by_row, by_column = (torch.zeros(len(side), dtype=torch.long, device=side.device) for side in (rows, columns))
    for tile in tiles(rows, columns, pairs.ids):
        for counts, bar, dim in (
            (by_row[tile.rows], to_beat[tile.rows, None], 1),
            (by_column[tile.columns], to_beat_by_column[tile.columns], 0),
        ):
            beaten = tile.values < bar  # never true of NaN, which so counts against the model
            counts += beaten.shape[dim] - tile.fill_excluded(True, beaten).sum(dim)
    return by_row + 1, pairs.own(pairs.sum(by_column)) + 1


def _uniformity(pairs: Pairs, rows: Tensor, columns: Tensor) -> Tensor:
    # -2 |x - y|^2 = 4 x.y - 2 |x|^2 - 2 |y|^2. Lengths are 1, or 0 for a zero row, and join the product as two columns.
    def widen(side: Tensor, first: bool) -> Tensor:
        lengths = -2 * side.square().sum(1, keepdim=True)
        return torch.cat([2 * side, *[lengths, torch.ones_like(lengths)][:: 1 if first else -1]], dim=1)

    rows, columns = _unroundable(widen(rows, True)), _unroundable(widen(columns, False))
    by_row = log_sum_exp_by_row(rows, columns, pairs.ids, 8.0, Precision.FULL).to(pairs.dtype)
    count = pairs.total**2 - int(pairs.ids.columns.unique_consecutive(return_counts=True)[1].square().sum())
    total = pairs.sum(by_row.exp().sum())
    return (total / count).log() if count else torch.full_like(total, math.nan)


def _unroundable(rows: Tensor) -> Tensor:
    """TF32 would turn ties into wins. Its settings are shared by all threads, so they stay, and float64 evades them."""
    return rows.double() if may_round_products(rows) else rows
