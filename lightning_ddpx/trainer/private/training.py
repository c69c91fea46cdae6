"""Lightning's training loops, which hand each step over to the run's `Lockstep`."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.run import counts
from lightning_ddpx.run.counts import Loss
from lightning_ddpx.run.feeds.training import TrainingFeed
from lightning_ddpx.run.patches import assigned, extended
from lightning_ddpx.run.scope import Scope
from lightning_ddpx.sync.batchnorm import trains_local_batch_norm
from lightning_ddpx.trainer.packages import package_of
from lightning_ddpx.trainer.private import versions
from lightning_ddpx.trainer.private.fetching import Loaders, StepsOwnIterator, VotingFetcher, fetches_batches
from lightning_ddpx.trainer.private.signals import stopping_for_sigterm

if TYPE_CHECKING:
    from lightning.pytorch.loops import _AutomaticOptimization, _FitLoop, _TrainingEpochLoop
else:
    _AutomaticOptimization = _FitLoop = _TrainingEpochLoop = object

_VALIDATE: Call[bool] = Call("deciding whether to validate", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def extend_optimization(scope: Scope, trainer: Trainer) -> None:
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    scope.enter_context(extended(loop, AutomaticOptimization, scope=scope))


def extend_training(scope: Scope, trainer: Trainer, after_step: Callable[[], None]) -> None:
    scope.enter_context(extended(trainer.fit_loop, FitLoop, scope=scope))
    scope.enter_context(extended(trainer.fit_loop.epoch_loop, EpochLoop, scope=scope, after_step=after_step))


def watching_fetches(
    trainer: Trainer, before: Callable[[], None], after: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Works under any strategy."""
    return extended(trainer.fit_loop.epoch_loop, WatchedEpochLoop, before_fetch=before, after_fetch=after)


class FitLoop(_FitLoop):
    scope: Scope

    def on_run_end(self) -> None:
        self.scope.replica.share_buffers()  # a hook may fold them into the weights, as pruning does
        with self.scope.replicas.around_last_hooks():
            super().on_run_end()


class EpochLoop(_TrainingEpochLoop):
    scope: Scope
    after_step: Callable[[], None]
    until_epoch_ends: contextlib.ExitStack
    voter: Any

    def run(self, data_fetcher: Any) -> None:
        undo = contextlib.ExitStack()
        with undo, assigned(self, "until_epoch_ends", undo):
            super().run(data_fetcher)
        self.scope.shards.end_epoch()

    def on_run_start(self, data_fetcher: Any) -> None:
        """After the hooks that start an epoch, which may change what a sampler draws."""
        scope, trainer, undo = self.scope, self.trainer, self.until_epoch_ends
        is_iterated = trainer.current_epoch == 0 or versions.is_resuming(trainer.fit_loop) or self.restarting
        loaders = undo.enter_context(contextlib.closing(Loaders(scope.team, data_fetcher, is_iterated)))
        super().on_run_start(data_fetcher)

        # Lightning is restarting only from a checkpoint without a bookmark. Then loaders without a state start anew.
        have_states = all(hasattr(loader, "load_state_dict") for loader in data_fetcher.combined_loader.flattened)
        first_step = 0 if self.restarting and not have_states else self.batch_progress.current.ready
        has_batch_norm = partial(trains_local_batch_norm, trainer.lightning_module)
        feed = TrainingFeed(scope.team, scope.signals, scope.evenness, loaders, first_step, has_batch_norm)
        vote = partial(scope.lockstep.vote_on_training_batch, feed)
        voter: Any = VotingFetcher(trainer, lambda: vote(may_defer=True, accumulates=self.next_batch_accumulates()))
        if not fetches_batches(data_fetcher):  # which batch is the last is not known beforehand
            voter = StepsOwnIterator(vote, scope.lockstep.vote_again, feed.fetch_again)
            loaders.hand_over(voter)
        undo.enter_context(assigned(self, "voter", voter))

    def next_batch_accumulates(self) -> bool:
        return (self.batch_progress.current.ready + 1) % self.trainer.accumulate_grad_batches != 0

    def advance(self, data_fetcher: Any) -> None:
        with self.scope.lockstep.training_step():
            if fetches_batches(data_fetcher):
                super().advance(self.voter)
            else:
                with stopping_for_sigterm(self.trainer):
                    if not data_fetcher.done:
                        self.voter.begin_step()
                super().advance(data_fetcher)
        self.after_step()

    def _broadcast_sigterm_tensor(self) -> None:
        """The vote tells of a SIGTERM."""

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        decision = super()._should_check_val_fx(data_fetcher)
        if not versions.validates_by_the_clock(self.trainer):
            return decision
        return any(self.scope.team.exchange(_VALIDATE, decision).values())  # each rank has a clock of its own


class AutomaticOptimization(_AutomaticOptimization):
    scope: Scope
    is_first_batch: bool  # of an optimizer step

    def run(self, optimizer: Optimizer, batch_idx: int, kwargs: OrderedDict) -> dict[str, Any]:
        is_first = batch_idx % self.trainer.accumulate_grad_batches == 0
        self.scope.shards.begin_batch(clears_gradients=is_first)
        with assigned(self, "is_first_batch", is_first), self.scope.lockstep.optimization():
            outputs = super().run(optimizer, batch_idx, kwargs)
        return outputs if self.scope.lockstep.gave_loss else {}

    def _training_step(self, kwargs: OrderedDict) -> Any:
        """As Lightning's, which refuses None on several ranks."""
        trainer = self.trainer
        result: Any = None

        def step() -> Loss:
            nonlocal result
            output = package_of(trainer).trainer.call._call_strategy_hook(trainer, "training_step", *kwargs.values())
            trainer.strategy.post_training_step()
            self.scope.shards.end_forward()  # before zero_grad reaches for every weight
            result = self.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)
            count = result.extra.get(counts.KEY)
            return Loss(result.closure_loss if count is None else output["loss"], count)

        parameters = trainer.precision_plugin.main_params(trainer.optimizers[0])
        loss = self.scope.lockstep.automatic_step(step, parameters, self.is_first_batch)
        if result.closure_loss is None or loss is None:
            return self.output_result_cls(loss, extra=result.extra)
        result.closure_loss = loss  # hooks still get the loss that the step gave
        return result


class WatchedEpochLoop(_TrainingEpochLoop):
    before_fetch: Callable[[], None]
    after_fetch: Callable[[], None]

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        start, stop = data_fetcher._start_profiler, data_fetcher._stop_profiler
        data_fetcher._start_profiler = partial(_call_each, start, self.before_fetch)
        data_fetcher._stop_profiler = partial(_call_each, stop, self.after_fetch)


def _call_each(*functions: Callable[[], None]) -> None:
    for function in functions:
        function()
