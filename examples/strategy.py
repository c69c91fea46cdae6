"""Any LightningModule, on two CPU ranks: python examples/strategy.py"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_ddpx  # noqa: F401  (registers the strategy)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def loss(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self.net(x).squeeze(1), y)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    L.seed_everything(0)
    x = torch.randn(301, 8)  # an odd number: no sample is repeated to even out the ranks
    y = x.sum(1)
    train = DataLoader(TensorDataset(x[:200], y[:200]), batch_size=16, shuffle=True)
    val = DataLoader(TensorDataset(x[200:], y[200:]), batch_size=16)
    trainer = L.Trainer(
        strategy="ddpx", accelerator="cpu", devices=2, max_epochs=5, logger=False, enable_checkpointing=False
    )
    trainer.fit(Regression(), train, val)
    if trainer.is_global_zero:
        print(f"val_loss: {trainer.callback_metrics['val_loss']:.4f}")
