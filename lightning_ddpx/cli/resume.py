"""Decide, before any rank starts, whether a checkpoint can be resumed with the given settings."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_ddpx.meds import MEDSContrastiveModule, MEDSDataModule

# These shape neither the weights nor the optimizer's state, so a new value does take effect.
_FREE = ("model.dropout", "model.encoder.dropout", "model.micro_batch_size")


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"ckpt_path: there is no file {path}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
        raise ValueError(f"ckpt_path: {path} is damaged, or is not a checkpoint of plain data.") from error
    if not isinstance(checkpoint, dict) or not {"meds", "optimizer_states"} <= checkpoint.keys():
        raise ValueError(f"ckpt_path: {path} is not a full checkpoint of MEDS pre-training.")
    return checkpoint


def check_resumable(
    checkpoint: dict[str, Any],
    settings: dict[str, Any],
    trainer: Trainer,
    model: MEDSContrastiveModule,
    data: MEDSDataModule,
) -> None:
    model.on_load_checkpoint(checkpoint)
    if position := checkpoint.get(type(data).__qualname__):
        data.load_state_dict(position)
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs < checkpoint["epoch"]:
        raise ValueError(f"The checkpoint is past trainer.max_epochs={trainer.max_epochs}. Raise it to go on.")

    # The checkpoint's learning rate and temperature would overwrite new ones without a word.
    saved, given = dict(_leaves(checkpoint["meds"]["config"])), dict(_leaves(settings))
    changed = [
        f"{key}={saved.get(key, 'null')} (now {given.get(key, 'null')})"
        for key in sorted(saved.keys() | given.keys())
        if key.startswith(("model.", "loss.")) and key not in _FREE and saved.get(key) != given.get(key)
    ]
    if saved and changed:
        raise ValueError(f"A resumed run keeps its model and loss. The checkpoint has {', '.join(changed)}.")
    model.load_state_dict(checkpoint["state_dict"])


def _leaves(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value
