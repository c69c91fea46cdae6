"""A job that goes on when machines leave or join. Run this on each, in a folder that they share:

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nnodes=1:2 --nproc-per-node=2 --max-restarts=3 \
        --rdzv-backend=c10d --rdzv-endpoint=FIRST_HOST examples/elastic.py

torchrun starts the script again after each change. `python examples/elastic.py` runs it on two CPU ranks.
It needs Lightning 2.5.3, for `save_on_exception`.
"""

import os

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_ddpx  # noqa: F401  (registers the strategy)

GLOBAL_BATCH = 24  # a multiple of every number of ranks that the job may have


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def training_step(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self.net(x).squeeze(1), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)


if __name__ == "__main__":
    nodes, devices = int(os.environ.get("GROUP_WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 2))
    L.seed_everything(0)
    x = torch.randn(480, 8)
    y = x.sum(1)
    loader = DataLoader(TensorDataset(x, y), batch_size=GLOBAL_BATCH // (nodes * devices), shuffle=True)
    # A kill costs at most 10 steps. torchrun stops ranks with SIGTERM, which then costs none.
    saving = ModelCheckpoint("elastic", every_n_train_steps=10, save_last=True, save_on_exception=True)
    trainer = L.Trainer(
        strategy="ddpx",
        accelerator="cpu",
        num_nodes=nodes,
        devices=devices,
        max_epochs=5,
        logger=False,
        callbacks=saving,
    )
    model = Regression()
    trainer.fit(model, loader, ckpt_path="last")  # at the first start there is none, and it begins afresh
    if trainer.is_global_zero:
        print(f"loss: {model.training_step((x, y)):.4f}")
