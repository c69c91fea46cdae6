"""Takes a fit back to a bookmark.

Lightning is made to start the bookmark's epoch in its ordinary way, with the random state that it had then, so that
hooks and samplers come to what they came to before. Only then do the counters, loaders and generators jump ahead.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.reports import name_ranks
from lightning_ddpx.comm.team import Team
from lightning_ddpx.data.lengths import own_loader
from lightning_ddpx.run.patches import assigned
from lightning_ddpx.run.resume.bookmark import BEFORE_EPOCH, ENDED, STARTED, Bookmark, Place
from lightning_ddpx.run.resume.generators import own_generators
from lightning_ddpx.run.resume.model import restore_gradients, set_switches
from lightning_ddpx.run.resume.plans import Rest
from lightning_ddpx.run.resume.readers import NOT_EXACT
from lightning_ddpx.run.resume.shares import share_for
from lightning_ddpx.sync.inventory import Inventory
from lightning_ddpx.trainer.private import versions
from lightning_ddpx.trainer.private.marks import SEED_VARIABLE, Marks
from lightning_ddpx.trainer.private.repeating import undoing_changes
from lightning_ddpx.trainer.private.totals import restore_metrics

_PLANS: Call[Any] = Call("resuming an epoch", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_ROUTES: Call[bool] = Call("resuming the buckets", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class Resumption:
    """From the loading of a checkpoint to the first step. All ranks make it, and call its methods, together."""

    def __init__(
        self,
        trainer: Trainer,
        team: Team,
        marks: Marks,
        bookmark: Bookmark,
        checkpoint: Any,
        loaded: list[tuple[object, str]],
    ) -> None:
        self.position, self.checkpoint, self.loaded = bookmark.position, checkpoint, loaded
        self.trainer, self.team, self.marks, self.readers = trainer, team, marks, marks.readers
        self.fit: Any = trainer.fit_loop
        self.loop: Any = trainer.fit_loop.epoch_loop
        self.has_shares = bool(bookmark.shares)
        self.same_ranks = len(bookmark.shares) in (0, team.size)
        self.share = share_for(team, bookmark.shares)
        self.first_share = bookmark.shares[0] if self.has_shares else None
        self.doubts = list(self.share.doubts)
        if missing := [rank for rank, share in enumerate(bookmark.shares) if share is None]:
            self.doubts.append(
                f"it was saved after a failure, without the generators and loaders of {name_ranks(missing)}"
            )
        self.is_within_epoch = self.position.stage not in (BEFORE_EPOCH, STARTED, ENDED)
        # Before any batch there is nothing to go back to, and the loaders start as they always do.
        self.readers.is_asleep = self.is_within_epoch or bool(self.share.places)
        self.has_loaded = self.has_begun = False

    def set_counters(self) -> None:
        """In place of Lightning's."""
        position, batches = self.position, self.loop.batch_progress
        for counters in (self.fit.epoch_progress.total, self.fit.epoch_progress.current):
            _set(counters, position.epoch)
        _set(batches.total, position.total_steps)
        batches.reset_on_run()
        self.loop._batches_that_stepped = position.logger_step
        self.fit._combined_loader_states_to_load = []  # rank 0's
        if not self.readers.is_asleep:
            self.marks.start_at(position)
        if not position.total_steps:  # so that the sanity check runs
            self.stop_restarting()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Around the first request for the loaders, which are to be those of the epoch in which they were made."""
        if self.has_loaded:
            yield
            return
        self.has_loaded, epochs = True, self.fit.epoch_progress.current
        epoch = self.share.loaded_in if self.has_shares else self.position.epoch
        if self.share.seed is not None:  # `seed_everything()` may have chosen it by chance
            os.environ[SEED_VARIABLE] = self.share.seed
        if self.share.random_at_loading is not None:
            self.share.random_at_loading.restore(self.trainer.strategy.root_device)
        with assigned(epochs, "processed", epoch), assigned(epochs, "completed", epoch):
            yield

    def begin_fit(self) -> None:
        self.stop_restarting()
        if not self.has_loaded:  # those that a setup hook has asked for have begun to read
            self.fit._combined_loader = None
        restore_metrics(self.trainer, self.share.metrics)
        self.marks.evenness.recall(self.share.needs)
        self.restore_buffers()
        restore_gradients(self.trainer.lightning_module, self.share.gradients or {})
        if self.position.stage == ENDED and self.position.is_last:
            with assigned(self.fit.epoch_progress.current, "completed", self.position.epoch - 1):
                self.loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        if self.position.stage == ENDED:
            self.position = self.position._replace(stage=BEFORE_EPOCH)

    def begin_training(self) -> None:
        """`on_train_start` may draw something that it keeps."""
        self.readers.set_random(self.share.random_before_training)

    def restore_switches(self) -> None:
        set_switches(self.trainer.lightning_module, self.share.switches)

    def restore_routes(self) -> None:
        """Unless other parameters are trained now, which they would not suit."""
        first, reducer = self.first_share, self.marks.reducer()
        if first is not None and first.routes is not None and self.same_ranks:
            suits = reducer is not None and reducer.trainable() == first.trainable
            if all(self.team.exchange(_ROUTES, suits).values()) and reducer is not None:
                reducer.go_back_to(first.routes)

    def begin_epoch(self) -> None:
        """After the hooks that start training, and before those that start the epoch."""
        readers, share, self.has_begun = self.readers, self.share, True
        if readers.is_asleep:
            self.restore_validation()
            readers.take_seeds(self.places)
        if self.is_within_epoch:
            readers.rewind_samplers(self.places)
            readers.set_random(share.random_before_epoch)
        elif readers.is_asleep:
            rests = readers.end_epoch(self.places, self.same_ranks) if self.places else []
            readers.is_asleep = False
            readers.set_random(share.random)
            self.agree(rests, 0)
            self.marks.rest_before(self.position)

    def repeating_hooks(self) -> contextlib.AbstractContextManager[None]:
        has_run = self.is_within_epoch or self.position.stage == STARTED
        return undoing_changes(self.trainer, self.checkpoint, self.loaded) if has_run else contextlib.nullcontext()

    def jump(self) -> None:
        """Before the epoch's iterators are made."""
        position, readers, places = self.position, self.readers, self.places
        if position.is_last:
            rests = readers.end_epoch(places, self.same_ranks) if places else []
        else:
            rests = readers.plan_rest(places, self.same_ranks, self.share.random_before_prefetch) if places else []
            readers.is_asleep = False
        step = self.agree(rests, position.step)
        steps, batches = self.trainer.num_training_batches, self.loop.batch_progress
        batches.is_last_batch = position.is_last or step >= steps
        if batches.is_last_batch and not self.same_ranks and steps != float("inf"):
            step = int(steps)
        _set(batches.current, step)
        readers.count_steps_from(step)
        self.marks.totals.go_on_from(self.share.totals)
        if batches.is_last_batch and not position.is_last:  # that batch would have stepped them
            self.loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def after_iterators(self) -> None:
        self.readers.is_asleep = False
        self.readers.set_random(self.share.random)

    @property
    def places(self) -> Sequence[Place]:
        readers = self.readers.all
        if not self.has_shares:
            return [Place(passes=1, taken=self.position.step, is_indexed=True) for _ in readers]
        if len(self.share.places) != len(readers):
            self.doubts.append(f"it was saved with {len(self.share.places)} training loaders, not {len(readers)}")
            return []
        return self.share.places

    def agree(self, rests: Sequence[Rest], step: int) -> int:
        """The number of the next step. Rank 0 also says what any rank doubts."""
        doubts = [*self.doubts, *(rest.doubt for rest in rests if rest.doubt)]
        doubts += own_generators(self.trainer.lightning_module, self.readers.all)
        steps = [rest.steps for rest in rests if rest.steps is not None]
        everyones = self.team.exchange(_PLANS, (steps, doubts)).values()
        doubts = list(dict.fromkeys(doubt for _, theirs in everyones for doubt in theirs))
        if doubts and self.team.rank == 0:
            warnings.warn(NOT_EXACT.format(reasons="; ".join(doubts)), stacklevel=2)

        # Steps of another size are numbered so that the last is the last of a whole epoch.
        choose = min if self.fit._combined_loader._mode == "min_size" else max
        counts = [(choose(all_ for all_, _ in own), choose(left for _, left in own)) for own, _ in everyones if own]
        return max(whole for whole, _ in counts) - max(left for _, left in counts) if counts else step

    def stop_restarting(self) -> None:
        for loop in (self.fit, self.loop, self.loop.val_loop):
            versions.stop_restarting(loop)

    def restore_buffers(self) -> None:
        buffers = Inventory(self.trainer.lightning_module).buffers()
        with torch.no_grad():
            for name, saved in self.share.buffers.items():
                if name in buffers and buffers[name].shape == saved.shape:
                    buffers[name].copy_(saved)

    def restore_validation(self) -> None:
        """Making its loaders, and starting their persistent workers, draws random numbers only the first time."""
        share, trainer, validation = self.share, self.trainer, self.loop.val_loop
        if share.validation_loaded_in is None or not trainer.enable_validation:
            return
        trainer.validating = True
        validation.setup_data()
        trainer.training = True
        validation._last_val_dl_reload_epoch = share.validation_loaded_in
        self.marks.has_validated = share.has_validated
        for loader in map(own_loader, validation._combined_loader.flattened if share.has_validated else ()):
            if getattr(loader, "persistent_workers", False):
                iter(loader)


def _set(counters: Any, count: int) -> None:
    counters.ready = counters.started = counters.processed = counters.completed = count
