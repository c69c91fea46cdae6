"""Reads where a checkpoint without a bookmark stopped. Its loop counters were aligned with that when it was saved."""

from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from lightning_ddpx.run.resume.bookmark import BEFORE_EPOCH, KEY, STEPPED, Position, entry_of
from lightning_ddpx.trainer.bookmarks import put_entry


class OlderPosition(Callback):
    def __init__(self, data: LightningDataModule) -> None:
        self.data = data

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(type(self.data).__qualname__, {})
        is_in_use = getattr(trainer, "datamodule", None) is self.data
        if KEY in checkpoint or not is_in_use or "step" not in saved or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]["total"]
        # After a save in `on_train_batch_end`, the logger's step has yet to count that batch.
        logger_step = (
            loop["epoch_loop.state_dict"]["_batches_that_stepped"] + batches["processed"] - batches["completed"]
        )
        stage = STEPPED if saved["step"] else BEFORE_EPOCH
        put_entry(
            checkpoint,
            entry_of(Position(stage, saved["epoch"], saved["step"], False, batches["processed"], logger_step)),
        )
