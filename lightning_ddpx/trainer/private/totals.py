"""The running totals of values that training logs for the epoch, which a scheduler or a checkpoint may follow."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ddpx.run.patches import wrapped
from lightning_ddpx.trainer.packages import package_of

_OPTIONS = ("prog_bar", "logger", "on_step", "add_dataloader_idx")
Total = dict[str, Any]  # with the keys of `_total_of`


class Totals:
    """One from before a resume enters the book when its key is first logged, since only `self.log` knows the options.

    The later values are then added to it in the order of an unbroken run, and so are rounded alike.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.earlier: dict[str, Total] = {}
        self.trainer = trainer
        self.made: list[str] = []

    @property
    def book(self) -> Any:
        return self.trainer.fit_loop.epoch_loop._results

    def following_logs(self) -> contextlib.AbstractContextManager[None]:
        def update(plain: Callable[..., None], key: str, *args: Any) -> None:
            if key in self.earlier and not self.has_values(key):
                _put(self.book[key], self.earlier[key])
            plain(key, *args)

        return wrapped(self.book, "update_metrics", update)

    def has_values(self, key: str) -> bool:
        return key in self.book and self.book[key].update_called

    def current(self) -> list[Total]:
        """No tensor is copied: Lightning replaces them as it adds."""
        items = {key: item for key, item in self.book.items() if item.is_tensor and item.meta.on_epoch}
        totals = {key: _total_of(item) for key, item in items.items() if not item.has_reset}
        return list((self.earlier | totals).values())

    def logged_metrics(self) -> list[str]:
        """The names of those that are torchmetrics objects, whose states are not kept."""
        return [item.meta.name for item in self.book.values() if not item.is_tensor]

    def go_on_from(self, totals: Sequence[Total]) -> None:
        self.earlier = {f"{total['hook']}.{total['name']}": total for total in totals}
        for key in filter(self.has_values, self.earlier):  # from the hooks that have run a second time
            _put(self.book[key], self.earlier[key])

    def join(self) -> None:
        """When the epoch's batches are over."""
        earlier, self.earlier = self.earlier, {}
        for key, total in earlier.items():
            if self.has_values(key):
                continue
            if key not in self.book:
                self.made.append(key)
                value = total["value"].to(self.trainer.strategy.root_device)
                plain = package_of(self.book).trainer.connectors.logger_connector.result._ResultCollection
                plain.log(self.book, total["hook"], total["name"], value, batch_size=1, **total["options"])
            _put(self.book[key], total)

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


def _put(item: Any, total: Total) -> None:
    if not item.is_tensor:
        return
    item.value = total["value"].to(item.value.device, copy=True)
    if item.meta.is_mean_reduction and total["count"] is not None:
        item.cumulated_batch_size = total["count"].to(item.value.device, copy=True)
    item.has_reset, item._computed = False, None
    item._update_count += 1
