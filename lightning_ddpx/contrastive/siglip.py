"""The pairwise sigmoid loss."""

import math

import torch
from torch import Tensor, nn

from lightning_ddpx.contrastive.arguments import Arguments
from lightning_ddpx.contrastive.base import PairLoss, is_number
from lightning_ddpx.contrastive.kernels import softplus_sum
from lightning_ddpx.contrastive.pairs import Pairs
from lightning_ddpx.contrastive.precision import softplus


class SigLipLoss(PairLoss):
    """Every row of `a` with every row of `b` is a yes-or-no question of its own. `logit_bias` is always learned.

    Zhai et al., "Sigmoid Loss for Language Image Pre-Training", arXiv:2303.15343.

        loss = SigLipLoss()(image_embeddings, text_embeddings)
    """

    def __init__(self, temperature: float = 0.1, bias: float = -10.0, learn_temperature: bool = True) -> None:
        super().__init__(temperature, learn_temperature)
        if not (is_number(bias) and math.isfinite(bias)):
            raise ValueError(f"bias must be a finite number, not {bias!r}.")
        self.logit_bias = nn.Parameter(torch.tensor(float(bias)))

    def forward(self, a: Tensor, b: Tensor, groups: Tensor | None = None) -> Tensor:
        """The global batch's mean loss, from this rank's rows. Rows of one group are not each other's negatives."""
        return self._mean(_local_sum, Arguments(a, b, groups), self.logit_bias)


def _local_sum(pairs: Pairs, scale: Tensor, bias: Tensor) -> Tensor:
    rows = pairs.a * scale
    positive = pairs.precision.dot(rows, pairs.b) + bias
    return softplus(-positive).sum() + softplus_sum(rows, pairs.columns(pairs.b), pairs.ids, bias, pairs.precision)
