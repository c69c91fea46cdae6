"""What a pre-training run does inside its ranks, besides training."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm  # type: ignore[import-untyped]

from lightning_ddpx.cli.pictures import draw_curves
from lightning_ddpx.cli.quiet import quieten
from lightning_ddpx.run.atomic import write_text


class RunFacts(Callback):
    """Write down what only the ranks know. Under spawn, the process that makes the summary is not one of them."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned rank never runs main(), and unpickling is the first of our code that it reaches.
        quieten()
        self.__dict__.update(state)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            stock = str(dist.get_backend()) if dist.is_initialized() else None
            backend = getattr(trainer.strategy, "resolved_backend", stock)
            facts = {"backend": backend, "world_size": trainer.world_size, "global_step": trainer.global_step}
            write_text(self.path, json.dumps(facts))


class Curves(Callback):
    """Draw the run's metrics when it ends, whatever the logger. They travel in checkpoints, and so span a resume."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._curves: dict[str, list[list[float]]] = {}
        self._losses: list[torch.Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if outputs and "loss" in outputs:
            self._losses.append(outputs["loss"] * trainer.accumulate_grad_batches)  # which Lightning has divided by
        if self._losses and (trainer.is_last_batch or len(self._losses) == 100):
            self._add(trainer, "train_loss", torch.stack(self._losses).mean())
            self._losses = []

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            for name in trainer.callback_metrics.keys() & {"val_loss", "val_recall_at_1", "val_recall_at_10"}:
                self._add(trainer, name, trainer.callback_metrics[name])

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._losses:
            self._add(trainer, "train_loss", torch.stack(self._losses).mean())
        if trainer.is_global_zero:
            draw_curves(self.path, self._curves)

    def state_dict(self) -> dict[str, Any]:
        return self._curves

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._curves = state_dict

    def _add(self, trainer: Trainer, name: str, value: torch.Tensor) -> None:
        self._curves.setdefault(name, []).append([trainer.global_step, float(value)])


class SeedEachBatch(Callback):
    """Give each rank its own dropout masks, which neither earlier validation nor a resume can shift."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        entropy = np.random.SeedSequence([self.seed, trainer.global_rank, trainer.current_epoch, batch_idx])
        seed = int(entropy.generate_state(1)[0])
        # torch.manual_seed would queue a call, with its traceback, for every kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)


class StepBar(ProgressBar):
    """One bar for the whole run. A small cohort's epoch is over before a bar for it could be read."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled:
            steps = trainer.estimated_stepping_batches
            self._bar = tqdm(
                desc="Training",
                initial=trainer.global_step,
                total=steps if 0 <= steps < float("inf") else None,
                unit="step",
                dynamic_ncols=True,
                mininterval=0.1 if sys.stderr.isatty() else 10,  # a log file keeps every redraw
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.update(trainer.global_step - self._bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            losses = {name: float(value) for name, value in trainer.callback_metrics.items() if name.endswith("_loss")}
            self._bar.set_postfix(losses, refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
