"""Decide, before any rank starts, whether a checkpoint can be resumed with the given settings."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ddpx.meds import MEDSDataModule
from lightning_ddpx.meds.checkpoint import check_vocabulary

# These shape neither the weights nor the optimizer's state, so a new value does take effect.
_FREE = ("model.dropout", "model.encoder.dropout", "model.encoder.sharded", "model.micro_batch_size")


def check_resumable(
    checkpoint: dict[str, Any], settings: dict[str, Any], trainer: Trainer, model: LightningModule, data: MEDSDataModule
) -> None:
    if "optimizer_states" not in checkpoint:
        raise ValueError(f"{settings['ckpt_path']} holds only weights, so it cannot be resumed.")
    check_vocabulary(checkpoint, data.vocabulary)
    if position := checkpoint.get(type(data).__qualname__):
        data.load_state_dict(position)
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs < checkpoint["epoch"]:
        raise ValueError(f"The checkpoint is past trainer.max_epochs={trainer.max_epochs}. Raise it to go on.")
    # The checkpoint's learning rate and temperature would overwrite new ones without a word.
    if (saved := checkpoint["meds"]["config"]) and (changed := differences(saved, settings, "model.", "loss.")):
        raise ValueError(f"A resumed run keeps its model and loss. The checkpoint has {changed}.")
    if not saved:  # then only the weights can say whether it is the same model
        model.load_state_dict(checkpoint["state_dict"])


def differences(saved: dict[str, Any], given: dict[str, Any], *prefixes: str) -> str:
    """The settings under `prefixes` that differ, as part of a sentence."""
    old, new = dict(_leaves(saved)), dict(_leaves(given))
    return ", ".join(
        f"{key}={old.get(key, 'null')} (now {new.get(key, 'null')})"
        for key in sorted(old.keys() | new.keys())
        if key.startswith(prefixes) and key not in _FREE and old.get(key) != new.get(key)
    )


def _leaves(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value
