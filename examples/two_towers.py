"""A CLIP-style model as a ContrastiveModule, on made-up pictures and captions: python examples/two_towers.py"""

from functools import partial

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ddpx import ContrastiveModule

WORDS = 30


class TwoTowers(ContrastiveModule):
    def __init__(self):
        # Each rank encodes 16 rows at a time, and each row still meets all 128 of the global batch.
        super().__init__(optimizer=partial(torch.optim.Adam, lr=0.01), micro_batch_size=16)
        self.picture = nn.Sequential(nn.Conv2d(1, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 32))
        self.caption = nn.EmbeddingBag(WORDS, 32)

    def encode(self, batch):
        pictures, captions = batch
        return self.picture(pictures), self.caption(captions)


def pairs(count, patterns):
    """A picture is the sum of its three words' patterns, and noise."""
    captions = torch.randint(WORDS, (count, 3))
    return TensorDataset(patterns[captions].sum(1) + 0.3 * torch.randn(count, 1, 8, 8), captions)


if __name__ == "__main__":
    L.seed_everything(0)
    patterns = torch.randn(WORDS, 1, 8, 8)
    train, val = DataLoader(pairs(1024, patterns), batch_size=64, shuffle=True), DataLoader(pairs(201, patterns), 64)
    trainer = L.Trainer(
        strategy="ddpx", accelerator="cpu", devices=2, max_epochs=5, logger=False, enable_checkpointing=False
    )
    trainer.fit(TwoTowers(), train, val)
    if trainer.is_global_zero:
        print(f"val_recall_at_1: {trainer.callback_metrics['val_recall_at_1']:.4f}")
