"""The running totals of values that training logs for the epoch, which a scheduler or a checkpoint may follow."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch import Tensor

_OPTIONS = ("prog_bar", "logger", "on_step", "add_dataloader_idx")
Total = dict[str, Any]  # with the keys of `_total_of`


class Totals:
    """Those from before a resume stay apart until the epoch ends, since only `self.log` knows a key's options."""

    def __init__(self, trainer: Trainer) -> None:
        self.earlier: Sequence[Total] = ()
        self.trainer = trainer
        self.made: list[str] = []

    @property
    def book(self) -> Any:
        return self.trainer.fit_loop.epoch_loop._results

    def current(self) -> list[Total]:
        """No tensor is copied: Lightning replaces them as it adds."""
        items = [item for item in self.book.values() if item.is_tensor and item.meta.on_epoch and not item.has_reset]
        return [*self.earlier, *map(_total_of, items)]

    def logged_metrics(self) -> list[str]:
        """The names of those that are torchmetrics objects, whose states are not kept."""
        return [item.meta.name for item in self.book.values() if not item.is_tensor]

    def join(self) -> None:
        """When the epoch's batches are over."""
        for total in self.earlier:
            key, value = f"{total['hook']}.{total['name']}", total["value"].to(self.trainer.strategy.root_device)
            if key not in self.book:
                self.made.append(key)
                _ResultCollection.log(self.book, total["hook"], total["name"], value, batch_size=1, **total["options"])
                self.book[key].reset()
            _add(self.book[key], value, total["count"])
        self.earlier = ()

    def end_epoch(self) -> None:
        while self.made:
            del self.book[self.made.pop()]


def last_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """As they were last read. Reading them afresh can need the other ranks."""
    metrics = trainer._logger_connector._callback_metrics
    return {name: value for name, value in metrics.items() if type(value) is Tensor}


def restore_metrics(trainer: Trainer, metrics: Any) -> None:
    device = trainer.strategy.root_device
    trainer._logger_connector._callback_metrics.update(
        {name: one.to(device, copy=True) for name, one in metrics.items()}
    )


def _total_of(item: Any) -> Total:
    meta = item.meta
    options = {name: getattr(meta, name) for name in _OPTIONS} | {"reduce_fx": meta.reduce_fx.__name__}
    count = item.cumulated_batch_size if meta.is_mean_reduction else None
    return {"hook": meta.fx, "name": meta.name, "options": options, "value": item.value.detach(), "count": count}


def _add(item: Any, value: Tensor, count: Tensor | None) -> None:
    if item.meta.is_mean_reduction and count is not None:
        item.cumulated_batch_size = item.cumulated_batch_size + count.to(value.device)
    if item.meta.is_max_reduction or item.meta.is_min_reduction:
        item.value = (torch.maximum if item.meta.is_max_reduction else torch.minimum)(item.value, value)
    else:
        item.value = item.value + value
    item.has_reset, item._computed = False, None
    item._update_count += 1
