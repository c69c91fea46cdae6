"""Negatives from every rank in a module that you already have: python examples/mixin.py"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddpx import GatherMixin


class InfoNCE(GatherMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(16, 8)

    def training_step(self, x):
        views = [F.normalize(self.encoder(x + 0.1 * torch.randn_like(x))) for _ in range(2)]
        a, b = self.all_gather_with_grad(views)  # all ranks' rows, however many each has
        loss = F.cross_entropy(a @ b.T / 0.1, torch.arange(len(a), device=self.device))
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(
        strategy="ddpx", accelerator="cpu", devices=2, max_epochs=5, logger=False, enable_checkpointing=False
    )
    trainer.fit(InfoNCE(), DataLoader(torch.randn(255, 16), batch_size=32, shuffle=True))
    if trainer.is_global_zero:
        print(f"loss: {trainer.callback_metrics['loss']:.4f}")
