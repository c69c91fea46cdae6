"""Train an encoder on labels, and keep the weights that do best on `tuning`."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_ddpx.meds.batch import collate
from lightning_ddpx.meds.checks import check_fraction, check_integer
from lightning_ddpx.meds.pairs import global_batch_loader
from lightning_ddpx.meds.samples import even_sample
from lightning_ddpx.meds.supervised.batches import LabelledBatches, NoisyBatches
from lightning_ddpx.meds.supervised.network import Network
from lightning_ddpx.meds.supervised.task import Task
from lightning_ddpx.meds.windows import LabelWindows

FORMAT_VERSION = 1
_SAMPLED_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class Finetuning:
    """The settings under `finetune` in configs/config.yaml."""

    held_out: bool
    baselines: bool
    fraction: float
    encoder_lr: float
    head_lr: float
    weight_decay: float
    dropout: float
    drop_code: float
    average_epochs: float
    patience: int

    def __post_init__(self) -> None:
        check_integer("patience", self.patience, 1)
        for name in ("dropout", "drop_code"):
            check_fraction(name, getattr(self, name))
        for name in ("encoder_lr", "head_lr", "weight_decay", "average_epochs"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a number of at least 0, but is {getattr(self, name)!r}.")
        if not 0 < self.fraction <= 1:
            raise ValueError(f"fraction must be above 0 and at most 1, but is {self.fraction!r}.")


class FinetuningModule(LightningModule):
    """It trains one network and keeps a moving average of its weights, and scores both on `tuning`.

    Args:
        record: What its checkpoints should hold about the run, in plain types.

    Attributes:
        used: The train rows that it learns from.
        best: Whichever network has had the lowest loss there.
        history: An entry for each time that `tuning` was scored: its `step`, and both networks' losses.
    """

    def __init__(
        self,
        encoder: nn.Module,
        windows: LabelWindows,
        task: Task,
        plan: Finetuning,
        *,
        batch_size: int,
        num_workers: int,
        seed: int,
        record: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.plan, self.batch_size, self.num_workers, self.seed = plan, batch_size, num_workers, seed
        self.record = dict(record)
        (self.used,) = task.subsets(plan.fraction, 1, seed)
        sample = collate([windows[row][1] for row in even_sample(self.used, _SAMPLED_ROWS)])
        self.trained = Network(encoder, task, self.used, sample)
        self.averaged, self.best = (copy.deepcopy(self.trained).requires_grad_(False) for _ in range(2))
        self.history: list[dict[str, float]] = []
        noise = {"drop_code": plan.drop_code, "dropout": plan.dropout}
        width = self.trained.weight.shape[1]
        self._train = NoisyBatches(windows, task.truth, self.used, **noise, width=width, seed=seed)
        self._tuning = LabelledBatches(windows, task.truth, task.tuning)
        self._names = ["trained", "averaged"] if plan.average_epochs else ["trained"]

    def choice(self) -> dict[str, Any] | None:
        """Which `weights` are in `best`, and from which entry of the history. None before there is any."""
        losses = [(entry[name], place, name) for place, entry in enumerate(self.history) for name in self._names]
        if not (finite := [loss for loss in losses if math.isfinite(loss[0])]):
            return None
        loss, place, name = min(finite)
        return {"weights": name, "step": self.history[place]["step"], "tuning_loss": loss, "check": place}

    def batch_counts(self) -> tuple[int, int]:
        """Of an epoch, and of a pass over `tuning`."""
        return math.ceil(len(self._train) / self.batch_size), math.ceil(len(self._tuning) / self.batch_size)

    def has_stalled(self) -> bool:
        choice = self.choice()
        return choice is not None and len(self.history) - 1 - choice["check"] >= self.plan.patience

    def train_dataloader(self) -> DataLoader:
        return global_batch_loader(self._train, self.trainer, self.batch_size, self.seed, self.num_workers, True)

    def val_dataloader(self) -> DataLoader:
        return global_batch_loader(self._tuning, self.trainer, self.batch_size, self.seed, self.num_workers, False)

    def configure_optimizers(self) -> Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": list(self.trained.encoder.parameters()), "lr": self.plan.encoder_lr},
            {"params": [self.trained.weight]},
            {"params": [self.trained.bias], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=self.plan.head_lr, weight_decay=self.plan.weight_decay)

    def on_train_start(self) -> None:
        self.trainer.should_stop |= self.has_stalled()  # a finished run that is started again

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        # The ranks' mean is then the global batch's, under any strategy, however its rows were dealt.
        rows = min(self.batch_size, len(self._train) - batch_idx * self.batch_size)
        loss = self.trained.summed_loss(batch) * self.trainer.world_size / rows
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=rows)
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        # Not at the batch's end, where callbacks have already saved the checkpoint.
        super().optimizer_step(*args, **kwargs)
        if self.plan.average_epochs:
            self._update_average()

    def on_validation_epoch_start(self) -> None:
        self._totals = torch.zeros(1 + len(self._names), dtype=torch.float64, device=self.device)

    def validation_step(self, batch: dict[str, Any]) -> None:
        losses = [getattr(self, name).summed_loss(batch).double() for name in self._names]
        self._totals = self._totals + torch.stack([losses[0].new_full((), len(batch["truth"])), *losses])

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        rows, *totals = self.trainer.strategy.reduce(self._totals, reduce_op="sum").tolist()
        losses = {name: total / rows for name, total in zip(self._names, totals, strict=True)}
        self.history.append({"step": self.global_step, **losses})
        if (choice := self.choice()) and choice["check"] == len(self.history) - 1:
            self.best.load_state_dict(getattr(self, choice["weights"]).state_dict())
        self.log("val_loss", min(losses.values()), sync_dist=True, batch_size=1)
        self.trainer.should_stop |= self.has_stalled()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["finetuning"] = {
            "format_version": FORMAT_VERSION,
            **self.record,
        }

    def get_extra_state(self) -> list[dict[str, float]]:
        """In the state dict, which alone comes back from spawned ranks."""
        return self.history

    def set_extra_state(self, state: list[dict[str, float]]) -> None:
        self.history = state

    @torch.no_grad()
    def _update_average(self) -> None:
        """An even mean of the first steps, so that the initial weights do not linger in it."""
        steps_in_epoch = math.ceil(self.batch_counts()[0] / self.trainer.accumulate_grad_batches)
        share = min(max(1 / (self.plan.average_epochs * steps_in_epoch), 1 / (self.global_step + 1)), 1)
        for average, latest in zip(self.averaged.parameters(), self.trained.parameters(), strict=True):
            average.lerp_(latest, share)
        for copied, buffer in zip(self.averaged.buffers(), self.trained.buffers(), strict=True):
            copied.copy_(buffer)
