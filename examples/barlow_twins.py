"""A loss of your own over the global batch, with micro-batches, and then checked: python examples/barlow_twins.py

Zbontar et al., "Barlow Twins: Self-Supervised Learning via Redundancy Reduction", arXiv:2103.03230.
"""

import torch
from torch import nn

from lightning_ddpx import ContrastiveModule
from lightning_ddpx.testing import assert_matches_single_process


class BarlowTwins(ContrastiveModule):
    def __init__(self):
        super().__init__(loss=nn.Identity(), micro_batch_size=4)  # the default loss has a parameter
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))

    def encode(self, batch):
        return [self.encoder(view) for view in batch]

    def standardize(self, z, rows):
        centred = z - self.all_reduce_with_grad(z.sum(0)) / rows
        return centred / (self.all_reduce_with_grad(centred.square().sum(0)) / rows + 1e-5).sqrt()

    def compute_loss(self, views, batch):
        rows = self.all_reduce_with_grad(torch.tensor(len(views[0]), device=self.device))
        a, b = (self.standardize(view, rows) for view in views)
        # Only width x width numbers travel, however large the batch is.
        correlation = self.all_reduce_with_grad(a.T @ b) / rows
        on_diagonal = correlation.diagonal()
        return (on_diagonal - 1).square().sum() + 0.005 * (correlation.square().sum() - on_diagonal.square().sum())


if __name__ == "__main__":
    x = torch.randn(25, 16)
    assert_matches_single_process(BarlowTwins, (x, x + 0.3 * torch.randn_like(x)), world_size=3)
    print("Three ranks give the gradients of one process.")
