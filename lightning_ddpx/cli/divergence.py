"""Stop a run whose numbers are no longer finite, before they reach its checkpoint."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_ddpx.trainer.strategy import DDPXStrategy

# Kept among the callback metrics, which alone come back from spawned ranks.
_KEY = "diverged_at_step"


def diverged_at(trainer: Trainer) -> int | None:
    return int(trainer.callback_metrics[_KEY]) if _KEY in trainer.callback_metrics else None


class StopOnDivergence(Callback):
    """It looks only where a checkpoint may follow, so that a step never waits for the device.

    All ranks stop by agreement. An exception would have Lightning kill the rank that is to explain it.
    """

    def __init__(self, every_n_steps: int) -> None:
        self.every_n_steps = every_n_steps

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if trainer.global_step % self.every_n_steps == 0:
            self._check(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer, pl_module)

    def _check(self, trainer: Trainer, module: LightningModule) -> None:
        if diverged_at(trainer) is not None:
            return
        # Weights can be finite, and yet too large to give a finite loss.
        numbers = [*module.parameters(), trainer.callback_metrics.get("val_loss", torch.zeros(()))]
        if not trainer.strategy.reduce_boolean_decision(all(one.isfinite().all() for one in numbers), all=True):
            trainer.callback_metrics[_KEY] = torch.tensor(trainer.global_step)
            trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None
            trainer.should_stop = True
            if isinstance(trainer.strategy, DDPXStrategy):  # its complaint of replicas that differ would hide the cause
                trainer.strategy.check_replicas_every_n_steps = None
