"""The supervised contrastive loss."""

from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.contrastive.arguments import Arguments, holds_floats, holds_integers, type_of
from lightning_ddpx.contrastive.base import PairLoss
from lightning_ddpx.contrastive.kernels import log_sum_exp_by_row
from lightning_ddpx.contrastive.pairs import Pairs


class SupConLoss(PairLoss):
    """Each row must pick, among all ranks' other rows, those that have its label.

    L_out of Khosla et al., "Supervised Contrastive Learning", arXiv:2004.11362.

        loss = SupConLoss()(embeddings, labels)
    """

    def __init__(self, temperature: float = 0.1, learn_temperature: bool = False) -> None:
        super().__init__(temperature, learn_temperature)

    def forward(self, rows: Tensor, labels: Tensor) -> Tensor:
        """The mean over the global batch's rows that have a positive, or 0 if none has.

        `rows` is (samples, width), or (samples, views, width). `labels` has an integer for each sample.
        """
        problem = _find_problem(rows, labels)
        if problem is None and rows.dim() == 3:
            rows, labels = rows.flatten(0, 1), labels[:, None].expand(-1, rows.shape[1]).flatten()
        return self._mean(_local_sum, Arguments(rows, rows, labels=labels, problem=problem))


def _local_sum(pairs: Pairs, scale: Tensor) -> Tensor:
    precision, rows, columns = pairs.precision, pairs.a * scale, pairs.columns(pairs.a)
    by_row = log_sum_exp_by_row(rows, columns, pairs.ids, scale.detach(), precision)

    # A class goes by its first place among the sorted labels, since counting the classes would make a GPU's host wait.
    labels = pairs.labels
    in_order = labels.sort().values
    classes = torch.searchsorted(in_order, labels)
    positives = torch.searchsorted(in_order, labels, right=True) - classes - 1  # how many each row has
    # The sum of a row's entries with its positives is its product with their sum, which needs no tile.
    columns = precision.rounded(columns)
    class_sums = torch.zeros_like(columns).index_add_(0, classes, columns)
    others = class_sums.index_select(0, pairs.own(classes)) - pairs.own(columns)
    mean_positive = (precision.rounded(rows) * others).sum(1) / pairs.own(positives).clamp(min=1)

    losses = (by_row - mean_positive).masked_fill(pairs.own(positives) == 0, 0)
    return losses.sum() * pairs.total / positives.count_nonzero().clamp(min=1)  # the caller divides by all rows


def _find_problem(rows: Any, labels: Any) -> str | None:
    if not holds_floats(rows):
        return f"rows of type {type_of(rows)}, but a floating-point tensor is needed"
    if rows.dim() not in (2, 3):
        return f"rows of shape {tuple(rows.shape)}, but (samples, width) or (samples, views, width) is needed"
    if not holds_integers(labels):
        return f"labels of type {type_of(labels)}, but a tensor of integers is needed"
    if labels.shape != (len(rows),):
        return f"labels of shape {tuple(labels.shape)} for rows of shape {tuple(rows.shape)}; it needs one a sample"
    return None
