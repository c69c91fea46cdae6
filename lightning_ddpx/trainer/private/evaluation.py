"""Lightning's loops for evaluation and prediction, in which a rank without a batch is idle."""

import contextlib
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ddpx.run.evenness import EVALUATION, PREDICTION, Shape
from lightning_ddpx.run.feeds.evaluation import EvaluationFeed
from lightning_ddpx.run.feeds.turns import NO_BATCH
from lightning_ddpx.run.patches import assigned, extended
from lightning_ddpx.run.scope import Scope
from lightning_ddpx.trainer.private.fetching import Loaders, VotingFetcher, fetches_batches

AnyLoop: Any = object  # what a mixin is mixed into is known only at run time


def extend_evaluation(scope: Scope, trainer: Trainer) -> None:
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        scope.enter_context(extended(loop, EvaluationLoop, scope=scope, stage_name=EVALUATION))
    scope.enter_context(extended(trainer.predict_loop, PredictionLoop, scope=scope, stage_name=PREDICTION))


class VotingLoop(AnyLoop):
    scope: Scope
    stage_name: str

    def run(self) -> Any:
        undo = contextlib.ExitStack()
        with undo, assigned(self, "until_pass_ends", undo), self.scope.lockstep.evaluation():
            return super().run()

    def on_run_start(self) -> None:
        super().on_run_start()
        scope, fetcher = self.scope, self._data_fetcher
        scope.metrics.take_over_syncs()  # the hooks may have made some
        loaders = self.until_pass_ends.enter_context(contextlib.closing(Loaders(scope.team, fetcher, is_iterated=True)))
        if fetches_batches(fetcher):
            feed = EvaluationFeed(scope.team, scope.signals, scope.evenness, loaders, self.stage_name)
            voting_fetcher = VotingFetcher(self.trainer, partial(scope.lockstep.vote_on_evaluation_batch, feed))
            self.until_pass_ends.enter_context(assigned(self, "_data_fetcher", voting_fetcher))
        else:  # each rank goes at its own pace, so any step may be uneven
            shares = loaders.shares
            scope.evenness.begin_step(Shape(self.stage_name, True, bool(shares.dealt), shares.are_strided))


class EvaluationLoop(VotingLoop):
    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        if dataloader_iter is None:
            self.scope.lockstep.start_evaluation_step()
        if batch is NO_BATCH:
            self.keep_pace(dataloader_idx)
        else:
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def keep_pace(self, dataloader_idx: int) -> None:
        """Lightning's bookkeeping for a step, without any of the user's code."""
        connector = self.trainer._logger_connector
        has_several_loaders = self._is_sequential and self.num_dataloaders > 1
        connector.on_batch_start(None, dataloader_idx if has_several_loaders else None)
        connector.on_batch_end()
        self.batch_progress.increment_ready()
        self.batch_progress.increment_started()
        self.batch_progress.increment_processed()
        self.batch_progress.increment_completed()
        if not self.trainer.sanity_checking:
            self._has_run = True
            connector.update_eval_step_metrics(self._seen_batches_per_dataloader[dataloader_idx])
            self._seen_batches_per_dataloader[dataloader_idx] += 1


class PredictionLoop(VotingLoop):
    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        if batch is not NO_BATCH:
            super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)
