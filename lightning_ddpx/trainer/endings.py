"""A job can be killed after its last checkpoint. Its restart must end as it would have."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities import rank_zero_info


def stop_again(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Lightning saves why `EarlyStopping` has stopped a fit, and trains on all the same."""
    states = checkpoint.get("callbacks", {})
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, EarlyStopping) and states.get(callback.state_key, {}).get("stopping_reason"):
            rank_zero_info(
                "EarlyStopping had stopped the fit of this checkpoint. To train on, leave that callback out."
            )
            trainer.should_stop = True


def take_averages(trainer: Trainer) -> None:
    """For a fit that has nothing left to train, where Lightning runs no hooks."""
    module = trainer.lightning_module
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        # With batch norm it has moved its average into the model before the last epoch.
        is_swa = isinstance(callback, StochasticWeightAveraging) and not callback.pl_module_contains_batch_norm(module)
        if is_swa or isinstance(callback, WeightAveraging):
            callback.on_train_end(trainer, module)
