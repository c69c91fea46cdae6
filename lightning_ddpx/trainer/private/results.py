"""Lightning's logging, with synced values sent through the run's `SyncedLog`."""

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.run.logs import Entry, Key, name_of_reduction
from lightning_ddpx.run.patches import extended
from lightning_ddpx.run.scope import Scope
from lightning_ddpx.trainer.packages import package_of
from lightning_ddpx.trainer.private.books import Books, Options

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
else:
    _LoggerConnector = _ResultCollection = object

_EPOCH_END: Call[None] = Call("the end of the epoch", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def extend_logging(scope: Scope, trainer: Trainer, books: Books) -> None:
    for number, book in enumerate(books.all):
        scope.enter_context(extended(book, Book, scope=scope, books=books, number=number))
    scope.enter_context(extended(trainer._logger_connector, LoggerConnector, scope=scope, books=books))


class Book(_ResultCollection):
    scope: Scope
    books: Books
    number: int

    @torch.compiler.disable
    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:  # type: ignore[override]
        if options["sync_dist_group"] is not None:  # Lightning syncs it, through `strategy.reduce`
            with self.scope.evenness.users_step(False):
                self.log_here(hook, name, value, **options)
            return
        key = Key(self.number, hook, name, self.dataloader_idx)
        batch_size = options.pop("batch_size")
        options["sync_dist_fn"] = _as_it_is
        if not isinstance(value, Tensor):
            self.log_metric(key, value, options)
        elif self.scope.team.step.is_filler:
            return
        elif (options["sync_dist"] or self.books.is_monitored(name)) and not options["rank_zero_only"]:
            self.log_synced(key, value, batch_size, options)
        else:
            self.log_here(hook, name, value, batch_size=batch_size, **options)
            self.books.note_unsynced(key, options)

    def log_here(self, hook: str, name: str, value: Any, **options: Any) -> None:
        super().log(hook, name, value, **options)

    def log_metric(self, key: Key, metric: Any, options: Options) -> None:
        """The others only need to hear of it, once an epoch."""
        is_new = self.books.item(key, options) is None
        self.log_here(key.hook, key.name, metric, **options)
        if is_new and not options["rank_zero_only"]:
            self.scope.log.add(Entry(key, "metric", 0, None, options), None)

    def log_synced(self, key: Key, value: Tensor, batch_size: int | None, options: Options) -> None:
        reduction = options["reduce_fx"] = name_of_reduction(key.name, options["reduce_fx"])
        if batch_size is None and self.batch is not None and options["on_epoch"] and reduction == "mean":
            extract_batch_size = package_of(self).utilities.data.extract_batch_size
            batch_size = self.batch_size = self.batch_size or extract_batch_size(self.batch)
        if not self:  # Lightning does not read an empty book, so nothing would flush this entry
            self.log_here(key.hook, key.name, value, batch_size=1, **options)
            self.reset()
        dtype = torch.float64 if torch.float64 in (value.dtype, torch.get_default_dtype()) else torch.float32
        weight = 1 if batch_size is None else int(batch_size)
        self.scope.log.add(Entry(key, reduction, weight, dtype, options), value)

    def metrics(self, on_step: bool) -> Any:
        self.scope.log.before_read()
        if not on_step:
            self.compute_metrics()
        return super().metrics(on_step)

    def compute_metrics(self) -> None:
        """Each is a collective, so the order must not be the one in which a rank happened to log them."""
        metrics = {key: item for key, item in self.valid_items() if not item.is_tensor}
        for key in sorted(metrics):
            self._get_cache(metrics[key], on_step=False)


class LoggerConnector(_LoggerConnector):
    scope: Scope
    books: Books

    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        if batch is not None and not self.scope.team.step.is_filler:
            self.books.note_batch()
        super().on_batch_start(batch, dataloader_idx)

    def on_batch_end(self) -> None:
        if self.trainer.training:
            self.scope.lockstep.end_training_batch()
        else:
            self.scope.lockstep.end_evaluation_step()
        super().on_batch_end()

    def epoch_end_reached(self) -> None:
        with self.scope.lockstep.waiting_for_others():
            self.books.end_batches()
        if self.trainer.training:  # no hook of a strategy comes before the callbacks, which may save
            self.scope.replica.share_buffers()
            self.scope.replica.name_unused()
        super().epoch_end_reached()
        self.books.all[self.books.current_number].compute_metrics()

    def on_epoch_end(self) -> None:
        self.scope.team.exchange(_EPOCH_END)  # by now every rank has heard what the others logged
        super().on_epoch_end()


def _as_it_is(value: Any, *_: Any, **__: Any) -> Any:
    return value
