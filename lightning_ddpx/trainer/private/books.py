"""Reads and writes Lightning's collections of logged results, its "books", of which each loop has one."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run.logs import Entry, Key
from lightning_ddpx.run.monitors import monitored_names
from lightning_ddpx.run.patches import assigned

Options = dict[str, Any]

_END: Call[bool] = Call("the end of the batches", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_LEND: Call[list[tuple]] = Call("lending logged values", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class Books:
    """For the length of a run, in which each book has the method `log_here`."""

    def __init__(self, trainer: Trainer, team: Team) -> None:
        epochs = trainer.fit_loop.epoch_loop
        loops: list[Any] = [epochs, epochs.val_loop, trainer.validate_loop, trainer.test_loop]
        self.all: list[Any] = [loop._results for loop in loops]
        self.trainer, self.team = trainer, team
        self.unsynced: dict[Key, Options] = {}
        self.with_batches: set[int] = set()  # the numbers of the books in whose pass this rank has had one
        self.followers: list[Any] = []
        self.monitored: set[str] = set()

    @property
    def current_number(self) -> int:
        return next(number for number, book in enumerate(self.all) if book is self.trainer._results)

    def item(self, key: Key, options: Options) -> Any:
        """None unless it has been logged since it was last reset."""
        suffix = f".{key.loader}" if options["add_dataloader_idx"] and key.loader is not None else ""
        item = self.all[key.book].get(f"{key.hook}.{key.name}{suffix}")
        return None if item is None or item.has_reset else item

    def is_monitored(self, name: str) -> bool:
        """Unless such a value is the same on all ranks, they set different rates, or name different files."""
        followers = [*self.trainer.lr_scheduler_configs, *self.trainer.callbacks]  # type: ignore[attr-defined]
        if followers != self.followers:  # a callback may replace them
            self.followers, self.monitored = followers, monitored_names(followers)
        return name in self.monitored

    def write(self, entry: Entry, value: Any, shown: Tensor | None) -> None:
        key, options = entry.key, entry.options
        if entry.reduction == "metric":
            if self.item(key, options) is not None:
                return
            value = self.trainer.lightning_module.get_submodule(options["metric_attribute"])
        book = self.all[key.book]
        with assigned(book, "dataloader_idx", key.loader):
            book.log_here(key.hook, key.name, value, batch_size=entry.weight, **options)
        if options["on_step"]:
            item = self.item(key, options)
            item._forward_cache = shown
            if shown is not None and not options["on_epoch"]:
                item.value = shown

    def note_unsynced(self, key: Key, options: Options) -> None:
        self.unsynced[key] = options

    def note_batch(self) -> None:
        self.with_batches.add(self.current_number)

    def end_batches(self) -> None:
        """A rank that had no batch at all still needs the keys that callbacks monitor."""
        number = self.current_number
        had_batch = number in self.with_batches
        self.with_batches.discard(number)
        everyones = self.team.exchange(_END, had_batch).values()
        if all(everyones) or not any(everyones):
            return
        lender = everyones.index(True)
        mine = self.unsynced_totals(number) if self.team.rank == lender else []
        for key, options, total in self.team.exchange(_LEND, mine).facts[lender]:
            if not had_batch and self.item(key, options) is None:
                self.write(Entry(key, "mean", 1, None, options), total.to(self.trainer.strategy.root_device), None)

    def unsynced_totals(self, number: int) -> list[tuple[Key, Options, torch.Tensor]]:
        totals = []
        for key, options in self.unsynced.items():
            if key.book != number or not options["on_epoch"] or options["rank_zero_only"]:
                continue
            if (item := self.item(key, options)) is not None:
                total = item.value / item.cumulated_batch_size if item.meta.is_mean_reduction else item.value
                totals.append((key, options, total.detach().cpu()))
        return totals
