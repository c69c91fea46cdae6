"""`on_train_epoch_start` runs again in a resumed epoch, since no checkpoint holds what it sets on data or modules.

What it does to things that the checkpoint does hold has been done once already, and is undone.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ddpx.run.patches import assigned
from lightning_ddpx.sync.comparing import checksums
from lightning_ddpx.sync.inventory import Inventory

_HOOK = "on_train_epoch_start"


@contextlib.contextmanager
def undoing_changes(trainer: Trainer, checkpoint: dict[str, Any]) -> Iterator[None]:
    """Only what has changed is loaded again, so what the script did after the loading stays."""
    module, connector = trainer.lightning_module, trainer._checkpoint_connector
    callbacks = [one for one in trainer.callbacks if is_overridden(_HOOK, one, Callback)]  # type: ignore[attr-defined]
    weights, optimizers = _weights(trainer), _optimizers(trainer)
    yield
    if trainer.strategy.reduce_boolean_decision(_weights(trainer) != weights, all=False):
        trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
    if trainer.strategy.reduce_boolean_decision(_optimizers(trainer) != optimizers, all=False):
        with assigned(connector, "_loaded_checkpoint", checkpoint):
            connector.restore_optimizers_and_schedulers()
    for callback in callbacks:
        if state := checkpoint.get("callbacks", {}).get(callback.state_key):
            callback.load_state_dict(state)


def _weights(trainer: Trainer) -> list[int]:
    inventory = Inventory(trainer.lightning_module)
    tensors = [*inventory.parameters.values(), *inventory.buffers().values()]
    return checksums([one for one in tensors if one.layout == torch.strided and not torch.nn.parameter.is_lazy(one)])


def _optimizers(trainer: Trainer) -> list[Any]:
    facts: list[Any] = [(id(optimizer), len(optimizer.state)) for optimizer in trainer.optimizers]
    for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
        facts.append({name: repr(value) for name, value in group.items() if name != "params"})
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return facts + [(id(one), getattr(one, "last_epoch", None)) for one in schedulers]
