"""Lightning's fit loops, which report to a fit's `Marks`, and go back to a bookmark if the checkpoint has one."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run.patches import assigned, extended, wrapped
from lightning_ddpx.run.resume import bookmark
from lightning_ddpx.run.resume.model import WeightSample, switches_of
from lightning_ddpx.run.resume.readers import NOT_EXACT, Readers
from lightning_ddpx.trainer.endings import noting_stops, stop_again, take_averages
from lightning_ddpx.trainer.packages import is_overridden, package_of, sigterm_class
from lightning_ddpx.trainer.private.fetching import fetches_batches
from lightning_ddpx.trainer.private.marks import Marks
from lightning_ddpx.trainer.private.repeating import Attributes, attributes_of, changed_since
from lightning_ddpx.trainer.private.resuming import Resumption

log = logging.getLogger("lightning_ddpx")

AnyLoop: Any = object  # what a mixin is mixed into is known only at run time
AnyLoader: Any = Iterable  # as `CombinedLoader` is, whose layout a mixin must share

_RESTORED: Call[Any] = Call("resuming a fit", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_BATCH_END = "on_train_batch_end"


class Keeper:
    """What the loops of one fit share."""

    def __init__(self, trainer: Trainer, team: Team, marks: Marks) -> None:
        self.trainer, self.team, self.marks = trainer, team, marks
        self.resumption: Resumption | None = None
        self.loaded_entry: dict[str, Any] | None = None  # it still holds, until the resumption is over
        self.before_loading: Attributes = []
        self.is_restored = self.is_training = False
        self.is_after_batch = False
        self.has_only_the_end = False  # of this epoch
        self.stopped_by: set[str] = set()  # the keys of `EarlyStopping` callbacks
        self.until_reload = contextlib.ExitStack()

    @contextlib.contextmanager
    def following_loops(self) -> Iterator[None]:
        fit: Any = self.trainer.fit_loop
        mixins = [
            (fit, FitLoop),
            (fit.epoch_loop, EpochLoop),
            (fit.epoch_loop.manual_optimization, ManualOptimization),
            (fit.epoch_loop.val_loop, ValidationLoop),
            (self.trainer._checkpoint_connector, Connector),
        ]
        with self.until_reload, contextlib.ExitStack() as undo:
            for owner, mixin in mixins:
                undo.enter_context(extended(owner, mixin, keeper=self))
            undo.enter_context(self.marks.totals.following_logs())
            if not self.trainer.lightning_module.automatic_optimization:
                undo.enter_context(self.marks.manual_steps.watching(self.trainer.strategy))
            yield

    def end_resumption(self) -> None:
        self.resumption = self.loaded_entry = None


def counters_of(loops: Any) -> list[int] | None:
    """Of a checkpoint's `loops`. A user who has changed them wants the fit to go on elsewhere."""
    fit = (loops or {}).get("fit_loop", {})
    names = "epoch_progress", "epoch_loop.batch_progress"
    if not all(name in fit for name in names):
        return None
    return [count for name in names for _, count in sorted(fit[name]["current"].items())]


class Connector(AnyLoop):
    keeper: Keeper

    def restore_model(self) -> None:
        """The first thing that is restored."""
        self.keeper.before_loading = attributes_of(self.trainer) if self._loaded_checkpoint else []
        super().restore_model()

    def restore_callbacks(self) -> None:
        """The last thing before the optimizers are made, which may ask for the loaders."""
        super().restore_callbacks()
        keeper, checkpoint = self.keeper, self._loaded_checkpoint
        loaded, keeper.before_loading = changed_since(keeper.before_loading), []
        if keeper.is_training or self.trainer.state.fn != "fit":  # as for the tuner, which comes back to where it was
            return
        entry = checkpoint.get(bookmark.KEY)
        if entry is not None and entry["counters"] != counters_of(checkpoint.get("loops")):
            entry = None
        mark = None if entry is None else bookmark.read(entry)
        _check_same_place(keeper.team, self._ckpt_path, checkpoint, mark)
        if checkpoint:
            keeper.marks.start_at(None)
            keeper.loaded_entry = entry
            keeper.resumption = mark and Resumption(self.trainer, keeper.team, keeper.marks, mark, checkpoint, loaded)

    def restore_training_state(self) -> None:
        super().restore_training_state()
        self.keeper.is_restored = True
        if self.keeper.resumption is not None and not self.keeper.is_training:
            self.keeper.resumption.set_counters()


class FitLoop(AnyLoop):
    keeper: Keeper

    def run(self) -> None:
        if self.keeper.resumption is not None:
            self.keeper.resumption.begin_fit()
            stop_again(self.trainer, self.keeper.resumption.checkpoint, self.keeper.stopped_by)
        with assigned(self.keeper, "is_training", True), noting_stops(self.trainer, self.keeper.stopped_by):
            super().run()
        if self.keeper.resumption is not None and not self.keeper.resumption.has_begun:
            take_averages(self.trainer)

    def setup_data(self) -> None:
        resumption = self.keeper.resumption
        if self._combined_loader is not None and not self._should_reload_train_dl:
            return
        if resumption is not None and resumption.has_loaded and not resumption.has_begun:
            return  # they are those of the epoch before, which is yet to be wound up
        with contextlib.nullcontext() if resumption is None else resumption.loading():
            self.keeper.marks.loading()
            super().setup_data()

    def _load_combined_loader_states(self) -> None:
        """The one call between the making of the loaders and their first iterators."""
        super()._load_combined_loader_states()
        undo, readers = self.keeper.until_reload, self.keeper.marks.readers
        undo.close()
        undo.enter_context(
            extended(self._combined_loader, CombinedReaders, readers=readers, prefetches=self.prefetches)
        )

    def prefetches(self) -> bool:
        return fetches_batches(self._data_fetcher) and self._data_fetcher.length is None

    def on_run_start(self) -> None:
        if self.keeper.resumption is not None:
            self.keeper.resumption.begin_training()
        self.keeper.marks.begin_training()
        super().on_run_start()
        self.keeper.marks.first_switches = switches_of(self.trainer.lightning_module)
        if self.keeper.resumption is not None:
            self.keeper.resumption.restore_switches()
            self.keeper.resumption.restore_routes()

    def on_advance_start(self) -> None:
        keeper, resumption = self.keeper, self.keeper.resumption
        if resumption is not None:
            resumption.begin_epoch()
        self.setup_data()
        keeper.marks.begin_epoch(makes_iterators=self.trainer.current_epoch > 0)
        with contextlib.nullcontext() if resumption is None else resumption.repeating_hooks():
            super().on_advance_start()
        if resumption is not None and not resumption.is_within_epoch:
            keeper.end_resumption()

    def on_advance_end(self) -> None:
        marks = self.keeper.marks
        marks.totals.join()
        try:
            with self.sparing_an_empty_epoch():
                super().on_advance_end()
        except sigterm_class(self):  # Lightning's own, which comes when all is done
            marks.end_epoch()
            raise
        marks.totals.end_epoch()
        marks.end_epoch()

    @contextlib.contextmanager
    def sparing_an_empty_epoch(self) -> Iterator[None]:
        """Hooks that count on what the epoch's steps have collected would fail at every restart."""
        is_empty, self.keeper.has_only_the_end = self.keeper.has_only_the_end, False
        try:
            yield
        except Exception as error:
            if not is_empty or isinstance(error, RankError | OSError):
                raise
            reason = f"it was saved after the epoch's last batch, and without any batch its end has failed ({error!r})"
            say = rank_zero_warn if self.trainer.is_global_zero else log.info
            say(NOT_EXACT.format(reasons=reason))
            self.trainer._logger_connector.reset_results()
            self.epoch_progress.increment_completed()


class EpochLoop(AnyLoop):
    keeper: Keeper
    until_step_ends: contextlib.ExitStack

    def run(self, data_fetcher: Any) -> None:
        super().run(data_fetcher)
        is_at_max_steps = self.max_steps != -1 and self.global_step >= self.max_steps
        is_stopping = is_at_max_steps or (self.trainer.should_stop and self.trainer.fit_loop._can_stop_early)
        self.keeper.marks.end_batches(is_stopping)

    def on_run_start(self, data_fetcher: Any) -> None:
        keeper, resumption = self.keeper, self.keeper.resumption
        if resumption is None:
            super().on_run_start(data_fetcher)
            keeper.marks.begin_batches(None)
            return
        resumption.jump()
        if self.trainer.current_epoch == 0:  # Lightning counts on those that it made with the loaders
            iter(data_fetcher)
        super().on_run_start(data_fetcher)
        resumption.after_iterators()
        keeper.end_resumption()
        keeper.marks.begin_batches(resumption.position.stage)
        keeper.has_only_the_end = self.batch_progress.is_last_batch
        if resumption.position.stage == bookmark.VALIDATED:
            with assigned(self, "_should_check_val_fx", lambda _: False):
                self.on_advance_end(data_fetcher)
        elif resumption.position.stage != bookmark.STEPPED:
            self.on_advance_end(data_fetcher)

    def advance(self, data_fetcher: Any) -> None:
        self.keeper.marks.begin_step()
        undo = contextlib.ExitStack()
        with undo, assigned(self, "until_step_ends", undo):
            super().advance(data_fetcher)

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        super().update_lr_schedulers(interval, update_plateau_schedulers)
        if interval == "step" and not update_plateau_schedulers:  # Lightning's first call after the optimizer
            self.keeper.marks.end_optimization()
            if is_overridden(_BATCH_END, self.trainer.lightning_module):
                self.until_step_ends.enter_context(_saving_after_the_module(self.trainer, self.keeper.marks))

    def on_advance_end(self, data_fetcher: Any) -> None:
        try:
            with assigned(self.keeper, "is_after_batch", True):
                super().on_advance_end(data_fetcher)
        except sigterm_class(self):
            if self.trainer.training:  # Lightning's own, which comes when all is done
                self.keeper.marks.end_step()
            raise
        self.keeper.marks.end_step()


class ManualOptimization(AnyLoop):
    keeper: Keeper

    def run(self, kwargs: Any) -> Any:
        self.keeper.marks.manual_steps.stepped.clear()
        return super().run(kwargs)


class ValidationLoop(AnyLoop):
    keeper: Keeper

    def run(self) -> Any:
        keeper, trainer = self.keeper, self.trainer
        if keeper.is_after_batch:
            keeper.marks.begin_validation(is_extra=trainer.should_stop and not self.is_scheduled())
        else:
            keeper.marks.has_validated = True
        keeper.marks.before_validation = WeightSample(trainer.lightning_module)
        outputs = super().run()
        keeper.marks.before_validation = None
        return outputs

    def is_scheduled(self) -> bool:
        fit = self.trainer.fit_loop
        with assigned(self.trainer, "should_stop", False):
            return fit.epoch_loop._should_check_val_fx(fit._data_fetcher)

    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        self.keeper.marks.before_validation = None
        if self.keeper.is_after_batch:
            self.keeper.marks.end_validation()
        with assigned(self.keeper.marks, "later_hook", "on_validation_end"):
            super()._on_evaluation_end(*args, **kwargs)


class CombinedReaders(AnyLoader):
    """Its iterators read through `readers`, while all other code still sees the loaders themselves."""

    readers: Readers
    prefetches: Callable[[], bool]

    def __iter__(self) -> Any:
        readers = self.readers.follow(self._flattened)
        with assigned(self, "_flattened", readers):
            super().__iter__()
        if self._mode == "max_size_cycle":
            self._iterator._consumed = [reader.place.passes > 1 for reader in readers]
        return self

    def __next__(self) -> Any:
        self.readers.before_fetch(self.prefetches())
        return super().__next__()


@contextlib.contextmanager
def _saving_after_the_module(trainer: Trainer, marks: Marks) -> Iterator[None]:
    """Lightning runs the module's `on_train_batch_end` last. A checkpoint must hold what that changes."""
    held: list[Callable[[], None]] = []

    def hold(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        held.append(partial(hook, *args, **kwargs))

    def save_first(end_batch: Callable[[], None]) -> None:
        holding.close()
        with assigned(trainer.lightning_module, "_current_fx_name", _BATCH_END):
            for hook in held:
                hook()
        end_batch()

    with contextlib.ExitStack() as holding, wrapped(trainer._logger_connector, "on_batch_end", save_first):
        holding.enter_context(assigned(marks, "later_hook", _BATCH_END))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, package_of(trainer).callbacks.Checkpoint):
                holding.enter_context(wrapped(callback, _BATCH_END, hold))
        yield


def _check_same_place(team: Team, path: Any, checkpoint: dict[str, Any], mark: bookmark.Bookmark | None) -> None:
    place, words = None, "has no checkpoint"
    if checkpoint:
        place = checkpoint.get("epoch"), checkpoint.get("global_step"), mark and tuple(mark.position)
        words = f"has restored step {place[1]} of epoch {place[0]} from {path}"
    if difference := first_difference(team.exchange(_RESTORED, (place, words)).facts, key=lambda facts: facts[0]):
        raise RankError(
            f"The ranks would resume at different places: rank {difference.first_rank} {difference.first[1]}, but rank "
            f"{difference.rank} {difference.other[1]}. Every rank must read the same file, as from a shared disk."
        )
