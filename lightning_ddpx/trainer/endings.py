"""A job can be killed after its last checkpoint. Its restart must end as it would have."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_ddpx.run.resume import bookmark
from lightning_ddpx.trainer.packages import package_of
from lightning_ddpx.trainer.private import versions

STOPPED_BY = "stopped_by"  # in a bookmark, for callbacks whose own state does not tell


@contextlib.contextmanager
def noting_stops(trainer: Trainer, stopped_by: set[str]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for callback in trainer.early_stopping_callbacks:
            undo.enter_context(versions.noting_early_stops(callback, stopped_by))
        yield


def stop_again(trainer: Trainer, checkpoint: dict[str, Any], stopped_by: set[str]) -> None:
    """Lightning saves why `EarlyStopping` has stopped a fit, and trains on all the same."""
    states, noted = checkpoint.get("callbacks", {}), checkpoint[bookmark.KEY].get(STOPPED_BY, ())
    for key in (callback.state_key for callback in trainer.early_stopping_callbacks):
        if key in noted or states.get(key, {}).get("stopping_reason"):
            rank_zero_info(
                "EarlyStopping had stopped the fit of this checkpoint. To train on, leave that callback out."
            )
            trainer.should_stop = True
            stopped_by.add(key)


def take_averages(trainer: Trainer) -> None:
    """For a fit that has nothing left to train, where Lightning runs no hooks."""
    module, kinds = trainer.lightning_module, package_of(trainer).callbacks
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        # With batch norm it has moved its average into the model before the last epoch.
        is_swa = isinstance(callback, kinds.StochasticWeightAveraging)
        has_swa_to_take = is_swa and not callback.pl_module_contains_batch_norm(module)
        is_average = versions.has(trainer, versions.WEIGHT_AVERAGING) and isinstance(callback, kinds.WeightAveraging)
        if has_swa_to_take or is_average:
            callback.on_train_end(trainer, module)
