"""Follows a fit, and can say at any moment where a checkpoint of its weights must resume.

A checkpoint holds no gradients and no half-done validation. So a *mark* is left wherever such a stretch begins, and a
checkpoint from within it resumes at that mark.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ddpx._torch import count_writes
from lightning_ddpx.comm.team import Team
from lightning_ddpx.data.randomness import RandomState
from lightning_ddpx.run.evenness import Evenness
from lightning_ddpx.run.monitors import monitored_names
from lightning_ddpx.run.resume.bookmark import (
    BEFORE_EPOCH,
    ENDED,
    STARTED,
    STEPPED,
    TRAINED,
    VALIDATED,
    Position,
    Share,
)
from lightning_ddpx.run.resume.generators import own_generators
from lightning_ddpx.run.resume.model import ManualSteps, WeightSample, switches_of
from lightning_ddpx.run.resume.readers import Readers
from lightning_ddpx.run.resume.shares import any_has_state, have_common_states
from lightning_ddpx.sync.inventory import Inventory
from lightning_ddpx.sync.reducer import Reducer
from lightning_ddpx.trainer.packages import is_overridden
from lightning_ddpx.trainer.private.fetching import fetches_batches
from lightning_ddpx.trainer.private.loaders import sampler_wrappers
from lightning_ddpx.trainer.private.totals import Totals, last_metrics

SEED_VARIABLE = "PL_GLOBAL_SEED"
_KEPT_BUFFER_BYTES = 2**20  # larger ones are rarely statistics, and copies of them all could fill the device


class Mark(NamedTuple):
    position: Position
    share: Share
    global_step: int = 0
    large_buffers: tuple[tuple[str, Tensor, int], ...] = ()  # with how often each had been written


class Marks:
    """`buffers_source` gives the rank whose buffers all ranks will get, or None if each keeps its own."""

    def __init__(
        self,
        trainer: Trainer,
        team: Team,
        evenness: Evenness,
        buffers_source: Callable[[], int | None],
        reducer: Callable[[], Reducer | None],
    ) -> None:
        self.readers = Readers(trainer.strategy.root_device, like_torchs=sampler_wrappers())
        self.totals = Totals(trainer)
        self.evenness = evenness
        self.has_gradients = False  # that have not reached the weights
        self.has_validated = False
        self.later_hook: str | None = None  # the module's, while callbacks run before it
        self.trainer, self.team, self.buffers_source, self.reducer = trainer, team, buffers_source, reducer
        self.fit: Any = trainer.fit_loop
        self.loop: Any = trainer.fit_loop.epoch_loop
        is_new = self.loop.batch_progress.total.ready == 0 and trainer.current_epoch == 0
        self.mark = Mark(Position(BEFORE_EPOCH, 0), Share()) if is_new else None
        self.epoch = 0
        self.stage: str | None = None  # if a checkpoint can resume right here, and need not go back to the mark
        self.base = Share()  # what lasts an epoch or longer
        self.first_step = 0  # of this epoch's iterators
        self.random_before_extras: RandomState | None = None
        self.global_step = 0  # before the current batch
        self.has_batches = False  # whether the readers' places are of this epoch
        self.is_cut_short = self.is_over = False
        self.manual_steps = ManualSteps(trainer.lightning_module)
        self.first_switches: dict[tuple[str, str], bool] = {}
        self.before_validation: WeightSample | None = None  # while one is under way
        self.must_compare_states: bool | None = None  # once in a fit
        self.of_generators: list[str] | None = None  # doubts, sought once in a fit
        self.inventory: Inventory | None = None

    # What the loops report

    def start_at(self, position: Position | None) -> None:
        """When a checkpoint is loaded. A position is one before which no loader need be read."""
        self.mark, self.stage = position and Mark(position, Share()), None

    def rest_before(self, position: Position) -> None:
        """Once the loaders are again as the epoch before has left them."""
        self.epoch, self.is_over = position.epoch - 1, True
        self.mark = self.take(BEFORE_EPOCH)._replace(position=position)

    def loading(self) -> None:
        """Just before the loaders are asked for."""
        self.base = self.base._replace(
            random_at_loading=RandomState.current(self.trainer.strategy.root_device),
            seed=os.environ.get(SEED_VARIABLE),
            loaded_in=self.trainer.current_epoch,
        )
        if self.mark is not None and not self.mark.share.places:
            self.mark = self.mark._replace(share=self.base)

    def begin_training(self) -> None:
        self.base = self.base._replace(random_before_training=self.readers.get_random())

    def begin_epoch(self, makes_iterators: bool) -> None:
        if makes_iterators:
            self.readers.before_epoch()
        self.base = self.base._replace(random_before_epoch=self.readers.get_random())
        self.is_cut_short = self.is_over = self.has_batches = self.has_gradients = False
        self.epoch, self.inventory = self.fit.epoch_progress.current.processed, None

    def begin_batches(self, resumes_at: str | None) -> None:
        """Once the iterators exist."""
        if self.must_compare_states is None:
            self.must_compare_states = any_has_state(self.team, self.readers.all)
        self.first_step = self.loop.batch_progress.current.ready
        self.stage, self.has_batches = resumes_at, resumes_at is not None

    def begin_step(self) -> None:
        self.global_step, self.stage, self.random_before_extras = self.trainer.global_step, None, None
        if self.must_compare_states and self.has_batches:
            are_common = have_common_states(self.team, [reader.place for reader in self.readers.all])
            self.base, self.must_compare_states = self.base._replace(have_common_states=are_common), False
        if self.has_gradients:
            return
        if self.has_batches:
            self.mark = self.take(STEPPED)
        elif self.mark is not None and self.mark.position.stage == BEFORE_EPOCH:
            self.mark = self.mark._replace(position=self.mark.position._replace(stage=STARTED))
        if self.mark is not None and self.trainer.accumulate_grad_batches > 1:
            self.mark = self.with_buffers(self.mark)

    def end_optimization(self) -> None:
        self.has_batches = True
        self.has_gradients = self.trainer.lightning_module.automatic_optimization and self.loop._should_accumulate()
        self.reach(TRAINED)

    def begin_validation(self, is_extra: bool) -> None:
        """After a batch. An extra one is made because the fit stops, and an unbroken fit would not make it."""
        if not self.has_gradients:
            self.mark, self.stage = self.take(TRAINED), None
            self.random_before_extras = self.mark.share.random if is_extra else None
        self.has_validated |= not is_extra

    def end_validation(self) -> None:
        self.reach(VALIDATED)

    def end_step(self) -> None:
        self.reach(STEPPED)

    def end_batches(self, is_stopping: bool) -> None:
        """An epoch that is cut short has its last hooks all the same, but is resumed where it was cut."""
        self.is_cut_short = is_stopping and not self.is_last
        if not self.is_cut_short:
            self.is_over, self.has_gradients, self.random_before_extras = True, False, None
            self.stage = ENDED
        elif self.stage is not None:
            self.mark, self.stage = self.take(self.stage), None

    def end_epoch(self) -> None:
        if not self.is_cut_short:
            self.mark, self.stage = self.take(BEFORE_EPOCH), None

    # For a checkpoint

    def has_swapped_weights(self) -> bool:
        return self.before_validation is not None and self.before_validation.has_changed()

    def current(self) -> Mark | None:
        """None if it is not known, as at the start of a fit that goes on in Lightning's own way."""
        mark, stage, doubts = self.mark, self.stage, []
        if stage is None and mark is not None and self.has_moved_on_from(mark):
            stage = TRAINED
            doubts.append("it was saved in the middle of a step")
        if stage == ENDED and self.fit.epoch_progress.current.processed == self.epoch:  # its hooks are yet to run
            stage = STEPPED
        if stage is not None:
            mark = self.take(stage)
            if self.later_hook and is_overridden(self.later_hook, self.trainer.lightning_module):
                doubts.append(f"it was saved before the module's {self.later_hook}, which is not made up for")
        if mark is None:
            return None
        if changed := [name for name, buffer, writes in mark.large_buffers if count_writes(buffer) != writes]:
            doubts.append(f"it was saved within an accumulation, whose batches change {changed[0]} a second time")
        if self.has_swapped_weights():
            doubts.append("it was saved in a validation for which a hook had changed the weights")
        if self.of_generators is None and self.has_batches:  # some are made only when they are first used
            self.of_generators = list(own_generators(self.trainer.lightning_module, self.readers.all))
        doubts += self.of_generators or []
        if mark.position.stage in (TRAINED, VALIDATED, STEPPED):
            followed = monitored_names(self.trainer.lr_scheduler_configs).intersection(self.totals.logged_metrics())
            doubts += [f"a scheduler follows {name}, a metric that will miss the earlier batches" for name in followed]
        if not mark.share.buffers and self.team.rank != 0:
            mark = self.with_buffers(mark)
        is_over = mark.position.is_last or not mark.position.step
        places, of_states = self.readers.for_checkpoint(mark.share.places, is_over)
        module, reducer = self.trainer.lightning_module, mark.share.routes and self.reducer()
        share = mark.share._replace(
            trainable=reducer.trainable() if reducer else [],
            places=places,
            gradients={} if module.automatic_optimization else self.manual_steps.waiting_gradients(),
            switches={key: on for key, on in switches_of(module).items() if self.first_switches.get(key, on) != on},
            metrics=last_metrics(self.trainer),
            doubts=doubts + of_states,
        )
        return mark._replace(share=share)

    def reach(self, stage: str) -> None:
        self.stage = None if self.has_gradients else stage

    @property
    def is_last(self) -> bool:
        return self.is_over or self.loop._num_ready_batches_reached()

    def has_moved_on_from(self, mark: Mark) -> bool:
        return mark.position.stage != BEFORE_EPOCH and self.trainer.global_step > max(
            mark.global_step, self.global_step
        )

    def take(self, stage: str) -> Mark:
        loop, batches, fetcher = self.loop, self.loop.batch_progress, self.fit._data_fetcher
        step, is_last = batches.current.ready, self.is_last
        is_between_epochs = stage in (ENDED, BEFORE_EPOCH)
        if fetches_batches(fetcher):
            places, before_prefetch = self.readers.places(step - self.first_step, bool(fetcher.batches), is_last)
        else:
            places, before_prefetch = self.readers.places(self.readers.fetches, False, is_last)
        validation_loaded_in = (
            None if loop.val_loop._combined_loader is None else loop.val_loop._last_val_dl_reload_epoch
        )
        reducer = self.reducer() if self.team.rank == 0 and self.team.size > 2 else None  # two terms have one sum
        share = self.base._replace(
            routes=reducer and reducer.routes(),
            random=self.random_before_extras or self.readers.get_random(),
            random_before_prefetch=before_prefetch,
            validation_loaded_in=validation_loaded_in,
            has_validated=self.has_validated,
            places=places,
            totals=() if is_between_epochs else self.totals.current(),
            needs=self.evenness.needs,
        )
        position = Position(stage, self.epoch, step, is_last, batches.total.ready, loop._batches_that_stepped)
        if is_between_epochs:
            position = position._replace(epoch=self.epoch + 1, step=0, is_last=loop._num_ready_batches_reached())
        return Mark(position, share, self.trainer.global_step)

    def with_buffers(self, mark: Mark) -> Mark:
        if self.buffers_source() not in (None, self.team.rank):
            return mark
        self.inventory = self.inventory or Inventory(self.trainer.lightning_module)
        small, large = {}, []
        for name, buffer in self.inventory.buffers().items():
            if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_inference():
                continue
            if buffer.nbytes <= _KEPT_BUFFER_BYTES:
                small[name] = buffer.detach().clone()
            else:
                large.append((name, buffer, count_writes(buffer)))
        share = mark.share._replace(buffers=small, shares_buffers=self.buffers_source() is not None)
        return mark._replace(share=share, large_buffers=tuple(large))
