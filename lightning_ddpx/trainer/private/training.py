"""Lightning's training loops, which hand each step over to the run's `Lockstep`."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call
from torch import Tensor
from torch.optim import Optimizer

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.data.lengths import check_none_is_empty
from lightning_ddpx.run.feed import TrainingFeed
from lightning_ddpx.run.patches import assigned, extended
from lightning_ddpx.run.scope import Scope
from lightning_ddpx.run.signals import Terminated
from lightning_ddpx.trainer.private.fetching import VotingFetcher, fetch, fetches_batches
from lightning_ddpx.trainer.private.signals import stop_for_sigterm

if TYPE_CHECKING:
    from lightning.pytorch.loops import _AutomaticOptimization, _TrainingEpochLoop
else:
    _AutomaticOptimization = _TrainingEpochLoop = object

_VALIDATE: Call[bool] = Call("deciding whether to validate", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def extend_training(scope: Scope, trainer: Trainer, after_step: Callable[[], None]) -> None:
    loop = trainer.fit_loop.epoch_loop
    scope.enter_context(extended(loop, EpochLoop, scope=scope, after_step=after_step))
    scope.enter_context(extended(loop.automatic_optimization, AutomaticOptimization, scope=scope))


def watching_fetches(
    trainer: Trainer, before: Callable[[], None], after: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Works under any strategy."""
    return extended(trainer.fit_loop.epoch_loop, WatchedEpochLoop, before_fetch=before, after_fetch=after)


class EpochLoop(_TrainingEpochLoop):
    scope: Scope
    after_step: Callable[[], None]
    voting_fetcher: Any

    def run(self, data_fetcher: Any) -> None:
        scope, combined = self.scope, data_fetcher.combined_loader
        if len(combined.flattened) > 1 and combined._mode == "max_size_cycle":
            check_none_is_empty(scope.team, combined.flattened)
        feed = TrainingFeed(scope.team, scope.sigterm, partial(fetch, data_fetcher))
        voting_fetcher = VotingFetcher(self.trainer, partial(scope.lockstep.vote_on_training_batch, feed))
        with assigned(self, "voting_fetcher", voting_fetcher):
            super().run(data_fetcher)

    def advance(self, data_fetcher: Any) -> None:
        with self.scope.lockstep.training_step():
            if fetches_batches(data_fetcher):
                super().advance(self.voting_fetcher)
            else:
                try:
                    self.scope.lockstep.vote_without_fetching()
                except Terminated:
                    raise stop_for_sigterm(self.trainer) from None
                super().advance(data_fetcher)
        self.after_step()

    def _broadcast_sigterm_tensor(self) -> None:
        """The vote tells of a SIGTERM."""

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        decision = super()._should_check_val_fx(data_fetcher)
        if self.trainer._val_check_time_interval is None:  # type: ignore[attr-defined]
            return decision
        return any(self.scope.team.exchange(_VALIDATE, decision).values())  # each rank has a clock of its own


class AutomaticOptimization(_AutomaticOptimization):
    scope: Scope

    def run(self, optimizer: Optimizer, batch_idx: int, kwargs: OrderedDict) -> dict[str, Any]:
        with self.scope.lockstep.optimization():
            outputs = super().run(optimizer, batch_idx, kwargs)
        return outputs if self.scope.lockstep.gave_loss else {}

    def _training_step(self, kwargs: OrderedDict) -> Any:
        """As Lightning's, which refuses None on several ranks."""
        trainer = self.trainer
        result: Any = None

        def step() -> Tensor | None:
            nonlocal result
            output = call._call_strategy_hook(trainer, "training_step", *kwargs.values())
            trainer.strategy.post_training_step()
            result = self.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)
            return result.closure_loss

        loss = self.scope.lockstep.automatic_step(step)
        return result if loss is result.closure_loss else self.output_result_cls(loss, extra=result.extra)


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
