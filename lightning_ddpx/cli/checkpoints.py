"""The one checkpoint that a pre-training run keeps."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_ddpx.cli.divergence import diverged_at
from lightning_ddpx.meds.checkpoint import describe_run
from lightning_ddpx.run.atomic import partial_path, publish, writing
from lightning_ddpx.trainer.checkpoints import can_replace
from lightning_ddpx.trainer.strategy import DDPXStrategy

_WORK_PER_SAVE = 10  # an epoch's save waits until training has taken this many times as long as the last save


class StandAlone(Callback):
    """Put the vocabulary and the settings in every checkpoint, also of a user's module that knows of neither."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        checkpoint["meds"] = describe_run(pl_module, data.vocabulary, data, self.settings)


class LastCheckpoint(Checkpoint):
    """Keep one checkpoint up to date: after epochs, every `every_n_steps`, and at the step where training stops.

    Lightning's `save_last` misses the final weights when a run stops between its saves.
    """

    def __init__(self, path: Path, every_n_steps: int) -> None:
        self.path, self.every_n_steps = path, every_n_steps
        self._saved_step: int | None = None
        self._step_before, self._has_trained = 0, False
        self._rest_until = 0.0

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._step_before, self._has_trained = trainer.global_step, True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        # Only straight after an optimizer step: a checkpoint holds no accumulated gradients.
        due = step > self._step_before and step % self.every_n_steps == 0
        if due and not trainer.is_last_batch:  # that one is saved after the epoch's validation
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A small cohort with a large vocabulary is trained on faster than its model is written.
        due = time.monotonic() >= self._rest_until or trainer.global_step % self.every_n_steps == 0
        if trainer.strategy.broadcast(due):
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)  # the only hook of a run that has no step left to take

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Only SIGTERM stops all ranks between steps. Before the first batch there is nothing new, or nothing restored.
        if isinstance(exception, SIGTERMException) and self._has_trained:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step == self._saved_step or diverged_at(trainer) is not None:
            return
        self._saved_step, start = trainer.global_step, time.monotonic()
        if isinstance(trainer.strategy, DDPXStrategy) and can_replace(trainer.strategy.checkpoint_io, self.path, None):
            trainer.save_checkpoint(self.path, weights_only=False)
        else:
            with writing(self.path):
                trainer.save_checkpoint(partial_path(self.path), weights_only=False)
                if trainer.is_global_zero:
                    publish(self.path)
        self._rest_until = start + (time.monotonic() - start) * (1 + _WORK_PER_SAVE)
