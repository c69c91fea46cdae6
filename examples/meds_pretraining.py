"""Pre-train an event encoder on two CPU ranks, without Hydra.

python examples/meds_pretraining.py [MEDS_FOLDER]
"""

import sys
import tempfile
from functools import partial

import lightning.pytorch as pl
import torch

from lightning_ddpx import ClipLoss
from lightning_ddpx.meds import (
    MEDSContrastiveModule,
    MEDSDataModule,
    PooledEncoder,
    warmup_cosine,
    write_synthetic_cohort,
)


def main(root, cache_dir=None):
    pl.seed_everything(0)
    data = MEDSDataModule(root, batch_size=128, cache_dir=cache_dir)  # of both ranks together
    model = MEDSContrastiveModule(
        PooledEncoder(len(data.vocabulary)),
        data.vocabulary,
        loss=ClipLoss(temperature=0.2, learn_temperature=False),
        optimizer=partial(torch.optim.AdamW, lr=2e-3, weight_decay=0.05),
        scheduler=warmup_cosine,
    )
    trainer = pl.Trainer(strategy="ddpx", accelerator="cpu", devices=2, max_epochs=5, log_every_n_steps=1)
    trainer.fit(model, datamodule=data)
    if trainer.is_global_zero:
        print(f"val_recall_at_10: {trainer.callback_metrics['val_recall_at_10']:.3f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(write_synthetic_cohort(f"{scratch}/meds"), f"{scratch}/cache")
