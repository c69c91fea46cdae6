"""The job of benchmarks/interruptions.py, as a user would write it: python -m benchmarks.interrupted_job FOLDER JSON"""

import json
import os
import sys
import time
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_ddpx import DDPXStrategy


class Noisy(Dataset):
    def __init__(self, size: int) -> None:
        self.rows = torch.randn(size, 17, generator=torch.Generator().manual_seed(size))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index] + 0.1 * torch.randn(17) + 0.1 * np.random.rand()


class Regression(L.LightningModule):
    """It is large enough for a save to take a while, and writes down what it is doing."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.net = nn.Sequential(nn.Linear(16, 512), nn.Dropout(0.2), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 1))

    def note(self, event: str) -> None:
        with (self.folder / "events").open("a") as events:
            print(event, self.global_rank, os.getpid(), time.time(), file=events)

    def setup(self, stage: str) -> None:
        torch.manual_seed(self.global_rank)
        self.note("start")

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(0.005)
        return (self.net(batch[:, 1:]) - batch[:, :1]).square().mean()

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        self.note("step")
        return self.loss(batch)

    def validation_step(self, batch: torch.Tensor, index: int) -> None:
        self.note("validation")
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        self.note("save")

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


class Saver(ModelCheckpoint):
    def on_exception(self, trainer: L.Trainer, module: L.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):  # after a failure, a checkpoint would lack the other ranks' states
            trainer.save_checkpoint(Path(self.dirpath, "last.ckpt"))


def main(
    folder: Path, ranks: int, backend: str, sharded: bool, workers: int, persistent: bool, accumulate: int
) -> None:
    L.seed_everything(0, workers=True, verbose=False)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=DDPXStrategy(backend, shard_optimizer=sharded),
        max_epochs=3,
        accumulate_grad_batches=accumulate,
        callbacks=Saver(folder, "last", every_n_train_steps=3, enable_version_counter=False),
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    options = {"num_workers": workers, "persistent_workers": persistent and workers > 0}
    train, validation = DataLoader(Noisy(83), 4, shuffle=True, **options), DataLoader(Noisy(21), 2, num_workers=workers)
    saved = max(folder.glob("*.ckpt"), key=os.path.getmtime, default=None)
    trainer.fit(model := Regression(folder), train, validation, ckpt_path=saved)
    torch.save(model.state_dict(), folder / f"weights {trainer.global_rank}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
