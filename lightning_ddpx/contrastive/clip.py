"""Symmetric InfoNCE."""

import torch
from torch import Tensor

from lightning_ddpx.contrastive.arguments import Arguments
from lightning_ddpx.contrastive.base import PairLoss
from lightning_ddpx.contrastive.kernels import log_sum_exp, log_sum_exp_by_row
from lightning_ddpx.contrastive.pairs import Pairs
from lightning_ddpx.contrastive.precision import softplus


class ClipLoss(PairLoss):
    """Each row of `a` must pick its partner among all ranks' rows of `b`, and the other way round.

    Radford et al., "Learning Transferable Visual Models From Natural Language Supervision", arXiv:2103.00020.

        loss = ClipLoss()(image_embeddings, text_embeddings, groups=patient_ids)
    """

    def __init__(self, temperature: float = 0.07, learn_temperature: bool = True) -> None:
        super().__init__(temperature, learn_temperature)

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        groups: Tensor | None = None,
        negatives: Tensor | None = None,
        shared_negatives: Tensor | None = None,
    ) -> Tensor:
        """The mean loss of the global batch, from this rank's rows. Rows of one group are not each other's negatives.

        `negatives`, of shape (..., width), are further wrong answers for every row of `a` on every rank. So are
        `shared_negatives`, which all ranks hold alike, as they do a queue. These count once, and do not travel.
        """
        return self._mean(_local_sum, Arguments(a, b, groups, negatives, shared_negatives), has_log_sum=True)


def _local_sum(pairs: Pairs, scale: Tensor) -> Tensor:
    rows, bound, precision = pairs.a * scale, scale.detach(), pairs.precision
    positive = precision.dot(rows, pairs.b)
    by_row, by_column = log_sum_exp(rows, pairs.columns(pairs.b), pairs.ids, bound, precision)
    by_column = pairs.own(pairs.log_sum(by_column))
    for block in pairs.wrong_answers:
        by_row = torch.logaddexp(by_row, log_sum_exp_by_row(rows, block, None, bound, precision))
    # The cross-entropy as log(1 + negatives / positive), which stays accurate when it is tiny.
    return (softplus(by_row - positive) + softplus(by_column - positive)).sum() / 2
