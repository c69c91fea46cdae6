"""`on_train_epoch_start` runs again in a resumed epoch, since no checkpoint holds what it sets on data or modules.

What it does to things that the checkpoint does hold has been done once already, and is undone.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ddpx.run.patches import assigned
from lightning_ddpx.sync.inventory import Inventory
from lightning_ddpx.trainer.packages import is_overridden, package_of

_HOOK = "on_train_epoch_start"
Attributes = list[tuple[object, dict[str, Any]]]


def attributes_of(trainer: Trainer) -> Attributes:
    """Of all that can have state of its own in a checkpoint."""
    owners = [*trainer.lightning_module.modules(), trainer.datamodule]  # type: ignore[attr-defined]
    return [(owner, dict(vars(owner))) for owner in owners if owner is not None]


def changed_since(before: Attributes) -> list[tuple[object, str]]:
    unset = object()
    return [
        (owner, name) for owner, old in before for name, new in vars(owner).items() if old.get(name, unset) is not new
    ]


@contextlib.contextmanager
def undoing_changes(trainer: Trainer, checkpoint: dict[str, Any], loaded: list[tuple[object, str]]) -> Iterator[None]:
    """`loaded` are the attributes that the checkpoint has set. What the script has done since the loading stays."""
    callbacks = [one for one in trainer.callbacks if is_overridden(_HOOK, one, "Callback")]  # type: ignore[attr-defined]
    callbacks = [one for one in callbacks if not isinstance(one, package_of(trainer).callbacks.ProgressBar)]
    if not callbacks and not is_overridden(_HOOK, trainer.lightning_module):
        yield
        return
    # A checkpoint's own weights may be others, such as an average.
    weights = {name: one.detach().to("cpu", copy=True) for name, one in _weights(trainer).items()}
    attributes = [(owner, name, _copy(vars(owner).get(name))) for owner, name in loaded]
    optimizers = _optimizers(trainer)
    yield

    for owner, name, value in attributes:
        vars(owner)[name] = value
    with torch.no_grad():
        for name, tensor in _weights(trainer).items():
            if name in weights and weights[name].shape == tensor.shape:
                tensor.copy_(weights.pop(name))
    if trainer.strategy.reduce_boolean_decision(_optimizers(trainer) != optimizers, all=False):
        with assigned(trainer._checkpoint_connector, "_loaded_checkpoint", checkpoint):
            trainer._checkpoint_connector.restore_optimizers_and_schedulers()
    for callback in callbacks:
        if state := checkpoint.get("callbacks", {}).get(callback.state_key):
            callback.load_state_dict(state)


def _copy(value: Any) -> Any:
    return copy.copy(value) if type(value) in (list, dict, set) else value


def _weights(trainer: Trainer) -> dict[str, Tensor]:
    """Without buffers that no checkpoint holds, which the hook may have to set."""
    module = trainer.lightning_module
    inventory = Inventory(module)
    unsaved = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, part in module.named_modules()
        for name in part._non_persistent_buffers_set
    }
    tensors = dict(module.named_parameters()) | {
        name: one for name, one in inventory.buffers().items() if name not in unsaved
    }
    return {name: one for name, one in tensors.items() if not torch.nn.parameter.is_lazy(one)}


def _optimizers(trainer: Trainer) -> list[Any]:
    facts: list[Any] = [(id(optimizer), len(optimizer.state)) for optimizer in trainer.optimizers]
    for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
        facts.append({name: repr(value) for name, value in group.items() if name != "params"})
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return facts + [(id(one), getattr(one, "last_epoch", None)) for one in schedulers]
