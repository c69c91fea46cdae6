"""Where the next training batch lies, and checkpoints from which Lightning goes on at exactly that place."""

from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer


def next_batch(trainer: Trainer) -> tuple[int, int]:
    """The epoch, and the step within it, of the first batch that has not reached the weights."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    if not batches.processed:
        return epochs.processed, 0
    if batches.processed >= trainer.num_training_batches:
        return epochs.started, 0
    # A checkpoint holds no accumulated gradients, so their batches are taken again.
    return epochs.started - 1, batches.processed - batches.processed % trainer.accumulate_grad_batches


class AlignCounters(Callback):
    """Make a checkpoint's loop counters say what `next_batch` does, in whichever hook it is saved.

    Left alone, Lightning counts an epoch that was cut short as done, and with `max_steps` it counts the epoch
    before a resume twice.
    """

    def __init__(self, data: LightningDataModule) -> None:
        self.data = data

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if getattr(trainer, "datamodule", None) is not self.data:
            return
        (epoch, step), loop = next_batch(trainer), checkpoint["loops"]["fit_loop"]
        begun = epoch + (step > 0)
        for counters in loop["epoch_progress"].values():
            counters.update(ready=begun, started=begun, processed=epoch, completed=epoch)

        batches = loop["epoch_loop.batch_progress"]
        current, total = batches["current"], batches["total"]
        epoch_is_over = current["processed"] >= trainer.num_training_batches
        done = total["processed"] - (0 if epoch_is_over else current["processed"] - step)
        # Lightning knows a save in `on_train_batch_end` by this lag, and then makes up for the logger's step.
        lag = current["processed"] - current["completed"] if step else 0
        for counters, count in ((current, step), (total, done)):
            counters.update(ready=count, started=count, processed=count, completed=count - lag)
        batches["is_last_batch"] = False
