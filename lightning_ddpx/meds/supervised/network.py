"""An encoder with a linear head, as fine-tuning trains it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ddpx.meds.batch import EventBatch
from lightning_ddpx.meds.supervised.head import Head
from lightning_ddpx.meds.supervised.task import Task


class Network(nn.Module):
    """It begins as the best constant, so that the first steps do not wreck a pre-trained encoder.

    Args:
        used: The task's train rows that it will learn from.
        sample: Some of their events. Embeddings are divided by their size there, so that one rate suits any encoder.
    """

    def __init__(self, encoder: nn.Module, task: Task, used: np.ndarray, sample: EventBatch) -> None:
        super().__init__()
        target, truth = task.target, task.truth[used]
        self.encoder, self.target = encoder, target
        with torch.no_grad():
            embeddings = encoder.eval()(sample)
        encoder.train()
        self.size = float(f"{embeddings.double().square().mean().sqrt():.2g}") or 1.0  # rounded: alike on every rank
        self.mean, self.std = (0.0, 1.0) if target.classes else (float(truth.mean()), float(truth.std()) or 1.0)
        bias = task.constant(used) if target.classes else [0.0]
        self.weight = nn.Parameter(embeddings.new_zeros(len(bias), embeddings.shape[1]))
        self.bias = nn.Parameter(embeddings.new_tensor(bias))

    def get_extra_state(self) -> float:
        return self.size

    def set_extra_state(self, state: float) -> None:
        self.size = state

    def summed_loss(self, batch: dict[str, Any]) -> Tensor:
        embeddings = self.encoder(batch["events"]) / self.size
        if "mask" in batch:
            embeddings = embeddings * batch["mask"].to(embeddings.dtype)
        outputs = nn.functional.linear(embeddings, self.weight, self.bias)
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if self.target.classes:
            return nn.functional.cross_entropy(outputs, batch["truth"], reduction="sum")
        return (outputs[:, 0] - ((batch["truth"] - self.mean) / self.std).to(outputs.dtype)).square().sum()

    def head(self) -> Head:
        weight, bias = (tensor.detach().cpu().double().numpy() for tensor in (self.weight, self.bias))
        return Head(self.target, weight * self.std / self.size, bias * self.std + self.mean)
