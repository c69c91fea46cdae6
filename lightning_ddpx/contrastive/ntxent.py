"""SimCLR's loss."""

import torch
from torch import Tensor

from lightning_ddpx.contrastive.arguments import Arguments
from lightning_ddpx.contrastive.base import PairLoss
from lightning_ddpx.contrastive.kernels import log_sum_exp_by_row
from lightning_ddpx.contrastive.pairs import Pairs
from lightning_ddpx.contrastive.precision import softplus


class NTXentLoss(PairLoss):
    """Each of the 2N rows must pick its partner among all the others, those of its own view included.

    Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", arXiv:2002.05709.

        loss = NTXentLoss(temperature=0.2, learn_temperature=False)(first_views, second_views)
    """

    def __init__(self, temperature: float = 0.07, learn_temperature: bool = True) -> None:
        super().__init__(temperature, learn_temperature)

    def forward(self, a: Tensor, b: Tensor, groups: Tensor | None = None) -> Tensor:
        """The global batch's mean loss, from this rank's rows. Rows of one group are not each other's negatives."""
        return self._mean(_local_sum, Arguments(a, b, groups))


def _local_sum(pairs: Pairs, scale: Tensor) -> Tensor:
    both = torch.stack([pairs.a, pairs.b], dim=1)  # [rows, 2, width]: partners lie side by side, so ids stay sorted
    rows, columns = both * scale, pairs.columns(both).flatten(0, 1)
    by_row = log_sum_exp_by_row(rows.flatten(0, 1), columns, pairs.ids.repeated(2), scale.detach(), pairs.precision)
    positive = pairs.precision.dot(rows, both.flip(1))
    return softplus(by_row.view(-1, 2) - positive).sum() / 2
