"""Fine-tune a pre-trained encoder on one task's labels, on two CPU ranks.

python examples/meds_finetuning.py CHECKPOINT MEDS_FOLDER LABELS_FOLDER
"""

import sys

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

from lightning_ddpx.meds import LabelWindows, load_encoder


class Classifier(pl.LightningModule):
    def __init__(self, encoder, train_labels, tuning_labels):
        super().__init__()
        self.encoder = encoder
        self.head = torch.nn.Sequential(torch.nn.LayerNorm(encoder.width), torch.nn.Linear(encoder.width, 1))
        self.register_buffer("train_labels", train_labels, persistent=False)
        self.register_buffer("tuning_labels", tuning_labels, persistent=False)
        self.auroc = BinaryAUROC()

    def forward(self, batch):
        return self.head(self.encoder(batch["events"]))[:, 0]

    def training_step(self, batch):
        labels = self.train_labels[batch["row"]].float()
        return torch.nn.functional.binary_cross_entropy_with_logits(self(batch), labels)

    def validation_step(self, batch):
        self.auroc.update(self(batch).sigmoid(), self.tuning_labels[batch["row"]])
        self.log("tuning_auroc", self.auroc, batch_size=len(batch["row"]))

    def configure_optimizers(self):
        # A lower rate keeps the encoder near what it has learned.
        groups = [{"params": self.encoder.parameters(), "lr": 1e-4}, {"params": self.head.parameters()}]
        return torch.optim.AdamW(groups, lr=1e-3)


def main(checkpoint, root, labels):
    pl.seed_everything(0)
    encoder, vocabulary = load_encoder(checkpoint)
    encoder.float().train()
    max_events = torch.load(checkpoint, map_location="cpu", weights_only=True)["meds"]["max_events"]
    train, tuning = (
        LabelWindows(root, vocabulary, labels, splits=[name], max_events=max_events) for name in ("train", "tuning")
    )
    model = Classifier(encoder, *(windows.table["boolean_value"].to_torch() for windows in (train, tuning)))
    trainer = pl.Trainer(strategy="ddpx", accelerator="cpu", devices=2, max_epochs=3, num_sanity_val_steps=0)
    trainer.fit(
        model,
        DataLoader(train, batch_size=32, shuffle=True, collate_fn=train.collate),
        DataLoader(tuning, batch_size=128, collate_fn=tuning.collate),
    )
    if trainer.is_global_zero:
        print(f"tuning_auroc: {trainer.callback_metrics['tuning_auroc']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
