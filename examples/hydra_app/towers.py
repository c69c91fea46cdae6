"""The app's own model and data."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_ddpx import ContrastiveModule

FEATURES = 8


class TwoTowers(ContrastiveModule):
    def __init__(self, width, loss, optimizer):
        super().__init__(loss=loss, optimizer=optimizer)
        self.left, self.right = nn.Linear(FEATURES, width), nn.Linear(FEATURES, width)

    def encode(self, batch):
        return self.left(batch[0]), self.right(batch[1])


def pairs(count):
    """The second of a pair is the first one backwards, with noise."""
    rows = torch.randn(count, FEATURES)
    return TensorDataset(rows, rows.flip(1) + 0.05 * torch.randn_like(rows))
