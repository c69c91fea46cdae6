"""A language model whose every token weighs the same, on two CPU ranks: python examples/language_model.py

Sentences differ in length, so the batches of two ranks, or of two accumulated steps, hold different numbers of tokens.
A mean of their means would favour the short ones. `averaged_over` makes the gradient that of one mean over all tokens.
"""

import lightning as L
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import lightning_ddpx  # noqa: F401  (registers the strategy)

WORDS, PADDING = 20, 0


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 32)
        self.body = nn.GRU(32, 32, batch_first=True)
        self.head = nn.Linear(32, WORDS)

    def loss(self, tokens):
        logits, targets = self.head(self.body(self.embedding(tokens[:, :-1]))[0]), tokens[:, 1:]
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING)
        return loss, (targets != PADDING).sum()

    def training_step(self, tokens):
        loss, count = self.loss(tokens)
        return {"loss": loss, "averaged_over": count}

    def validation_step(self, tokens):
        loss, count = self.loss(tokens)
        self.log("val_loss", loss, sync_dist=True, batch_size=int(count))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


def sentence():
    """Counts upward from any word, for 2 to 29 words."""
    return (torch.randint(WORDS, ()) + torch.arange(torch.randint(2, 30, ()))) % (WORDS - 1) + 1


def collate(sentences):
    return pad_sequence(sentences, batch_first=True, padding_value=PADDING)


if __name__ == "__main__":
    L.seed_everything(0)
    train = DataLoader([sentence() for _ in range(201)], batch_size=8, shuffle=True, collate_fn=collate)
    val = DataLoader([sentence() for _ in range(51)], batch_size=8, collate_fn=collate)
    trainer = L.Trainer(
        strategy="ddpx",
        accelerator="cpu",
        devices=2,
        max_epochs=4,
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(), train, val)
    if trainer.is_global_zero:
        print(f"val_loss: {trainer.callback_metrics['val_loss']:.4f}")
