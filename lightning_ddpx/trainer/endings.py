"""A job can be killed after its last checkpoint. Its restart must end as it would have."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_ddpx.trainer.packages import package_of


def stop_again(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Lightning saves why `EarlyStopping` has stopped a fit, and trains on all the same."""
    states, early_stopping = checkpoint.get("callbacks", {}), package_of(trainer).callbacks.EarlyStopping
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, early_stopping) and states.get(callback.state_key, {}).get("stopping_reason"):
            rank_zero_info(
                "EarlyStopping had stopped the fit of this checkpoint. To train on, leave that callback out."
            )
            trainer.should_stop = True


def take_averages(trainer: Trainer) -> None:
    """For a fit that has nothing left to train, where Lightning runs no hooks."""
    module, kinds = trainer.lightning_module, package_of(trainer).callbacks
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        # With batch norm it has moved its average into the model before the last epoch.
        is_swa = isinstance(callback, kinds.StochasticWeightAveraging)
        has_swa_to_take = is_swa and not callback.pl_module_contains_batch_norm(module)
        if has_swa_to_take or isinstance(callback, kinds.WeightAveraging):
            callback.on_train_end(trainer, module)
