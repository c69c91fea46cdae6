"""What a pre-training run does inside its ranks, besides training."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from tqdm import tqdm  # type: ignore[import-untyped]

from lightning_ddpx.cli.quiet import quieten


class LastCheckpoint(Checkpoint):
    """Keep one checkpoint up to date: after each epoch, and at the step where training stops.

    Lightning's `save_last` misses the final weights when a run stops between its saves.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved_step: int | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Lightning is about to count this epoch as finished. Saved now, a resumed run takes the rest of it.
        if (trainer.should_stop or trainer.global_step == trainer.max_steps) and not trainer.is_last_batch:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step == self._saved_step:
            return
        self._saved_step = trainer.global_step
        # A kill during the write must leave the previous checkpoint whole.
        partial = self.path.with_suffix(".partial")
        trainer.save_checkpoint(partial, weights_only=False)
        if trainer.is_global_zero:
            partial.replace(self.path)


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
            self.path.write_text(json.dumps(facts))


class SeedEachEpoch(Callback):
    """Give each rank its own dropout masks, which neither earlier validation nor a resume between epochs can shift."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        entropy = np.random.SeedSequence([self.seed, trainer.global_rank, trainer.global_step])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    # A resume within an epoch skips the hook above.
    on_train_start = on_train_epoch_start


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
