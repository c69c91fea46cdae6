"""InfoNCE in one direction, with which retrievers are trained."""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.contrastive.arguments import Arguments, find_problem
from lightning_ddpx.contrastive.base import PairLoss, is_number
from lightning_ddpx.contrastive.kernels import log_sum_exp_by_row
from lightning_ddpx.contrastive.pairs import Pairs, divisors, normalize
from lightning_ddpx.contrastive.precision import softplus
from lightning_ddpx.contrastive.strips import CrossEntropySum


class InfoNCELoss(PairLoss):
    """Each query must pick its document among all ranks' documents and negatives.

    van den Oord et al., "Representation Learning with Contrastive Predictive Coding", arXiv:1807.03748. At its defaults
    it is sentence-transformers' `MultipleNegativesRankingLoss`.

        loss = InfoNCELoss()(queries, documents, negatives=hard_negatives)

    Args:
        margin: A wrong answer whose cosine exceeds the right one's plus this is left out, as it may well be right too.
    """

    def __init__(self, temperature: float = 0.05, learn_temperature: bool = False, margin: float | None = None) -> None:
        super().__init__(temperature, learn_temperature)
        if margin is not None and not (is_number(margin) and math.isfinite(margin)):
            raise ValueError(f"margin must be a finite number or None, not {margin!r}.")
        self.margin = margin

    def forward(
        self,
        queries: Tensor,
        documents: Tensor,
        groups: Tensor | None = None,
        negatives: Tensor | None = None,
        shared_negatives: Tensor | None = None,
    ) -> Tensor:
        """The mean loss of the global batch, from this rank's rows. Rows of one group are not each other's negatives.

        `negatives`, of shape (..., width), are further wrong answers for every query on every rank. So are
        `shared_negatives`, which all ranks hold alike, as they do a queue. These count once, and do not travel.
        """
        return self._over_prefixes(None, queries, documents, groups, negatives, shared_negatives)

    def _over_prefixes(
        self,
        prefixes: dict[int, float] | None,
        queries: Any,
        documents: Any,
        groups: Any = None,
        negatives: Any = None,
        shared_negatives: Any = None,
    ) -> Tensor:
        """`prefixes` has the weight of each width, in rising order. The rows must be cut to the last."""
        arguments = Arguments(queries, documents, groups, negatives, shared_negatives)
        if prefixes and not find_problem(arguments) and queries.shape[1] < max(prefixes):
            problem = f"views of width {queries.shape[1]}, but MatryoshkaLoss has a width of {max(prefixes)}"
            arguments = arguments._replace(problem=problem)
        settings = "" if self.margin is None else f" with a margin of {float(self.margin)}"
        settings += f" over the widths and weights {prefixes}" if prefixes else ""
        return self._mean(partial(_local_sum, prefixes, self.margin), arguments, settings=settings)


def _local_sum(prefixes: dict[int, float] | None, margin: float | None, pairs: Pairs, scale: Tensor) -> Tensor:
    add_up = _sum_in_strips if pairs.a.is_cpu else _sum_in_tiles
    return add_up(prefixes or {pairs.a.shape[1]: 1.0}, margin, pairs, scale)


def _sum_in_strips(prefixes: dict[int, float], margin: float | None, pairs: Pairs, scale: Tensor) -> Tensor:
    *shorter, _ = prefixes
    blocks = [pairs.columns(pairs.b), *pairs.wrong_answers]
    rows = pairs.a * scale
    row_factors = _factors(pairs.a, shorter)
    column_factors = torch.cat([_factors(block, shorter) for block in blocks], dim=1)
    terms = rows * pairs.b
    positives = torch.stack([terms[:, :width].sum(1) for width in prefixes])  # [prefixes, rows]
    positives = torch.cat([positives[:-1] * row_factors * _factors(pairs.b, shorter), positives[-1:]])
    ceilings = _ceilings(positives, scale, margin)
    return CrossEntropySum.apply(prefixes, pairs.ids, ceilings, positives, row_factors, column_factors, rows, *blocks)


def _sum_in_tiles(prefixes: dict[int, float], margin: float | None, pairs: Pairs, scale: Tensor) -> Tensor:
    """For a GPU, where products are cheap, and each prefix's rows must be rounded for themselves."""
    sides = [pairs.a, pairs.b, pairs.columns(pairs.b), *pairs.wrong_answers]
    total = scale.new_zeros(())
    for width, weight in prefixes.items():
        a, b, *blocks = sides if width == pairs.a.shape[1] else [normalize(side[:, :width]) for side in sides]
        rows = a * scale
        positive = pairs.precision.dot(rows, b)
        ceilings = _ceilings(positive, scale, margin)
        sums = [
            log_sum_exp_by_row(rows, block, None if number else pairs.ids, scale.detach(), pairs.precision, ceilings)
            for number, block in enumerate(blocks)
        ]
        total = total + weight * softplus(reduce(torch.logaddexp, sums) - positive).sum()
    return total


def _factors(rows: Tensor, widths: list[int]) -> Tensor:
    """[widths, rows]: what makes each prefix a unit row."""
    return torch.cat([rows.new_empty(0, len(rows)), *(1 / divisors(rows[:, :width]).T for width in widths)])


def _ceilings(positives: Tensor, scale: Tensor, margin: float | None) -> Tensor | None:
    if margin is None:
        return None
    # A copy of the right answer can differ from it in its last bits, and must not count as exceeding it.
    return (positives + scale * (margin + 16 * torch.finfo(positives.dtype).eps)).detach()
