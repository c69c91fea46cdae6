"""Decide, before any rank starts, whether a checkpoint can be resumed with the given settings."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ddpx.cli.config_files import leaves
from lightning_ddpx.cli.overrides import Given
from lightning_ddpx.meds import MEDSDataModule
from lightning_ddpx.meds.checkpoint import check_vocabulary, saved_vocabulary

# These shape neither the weights nor the optimizer's state, so a new value does take effect.
FREE = ("model.dropout", "model.encoder.dropout", "model.encoder.sharded", "model.micro_batch_size")
# The checkpoint's learning rate and temperature would overwrite new ones, and other views would make another run.
_FIXED = ("model.", "loss.", "seed", "data.seed", "data.views.", "data.max_events", "init_from")
# These change the result too, but for good reasons. Typing one key of a group shows that its change is meant.
_ON_REQUEST = (
    ("trainer.max_epochs", "trainer.max_steps"),
    ("model.dropout", "model.encoder.dropout"),
    ("trainer.gradient_clip_val", "trainer.gradient_clip_algorithm"),
    ("data.batch_size",),
    ("trainer.accumulate_grad_batches",),
    ("trainer.limit_train_batches",),
    ("trainer.precision",),
)
# These follow from other keys, or play no part in pre-training.
_UNSAID = ("ckpt_path", "resume", "output_dir", "logger.save_dir")
_UNSAID_OF_OTHERS = (
    *("probe.", "finetune.", "predict.", "data.labels", "data.keep", "data.lookback_hours"),
    *("trainer.default_root_dir", "trainer.logger", "trainer.strategy."),
)


def follow_checkpoint(settings: dict[str, Any], checkpoint: dict[str, Any], given: Given) -> None:
    """An experiment has gained `snapshots` since the first release, whose checkpoints must still open under it."""
    saved = checkpoint["meds"]
    encoder = saved["config"].get("model", {}).get("encoder") or saved["encoder"]["arguments"]
    node = settings["model"].get("encoder") or {}
    if node.get("snapshots") and not encoder.get("snapshots") and "model.encoder.snapshots" not in given.typed:
        node["snapshots"] = None


def check_resumable(
    checkpoint: dict[str, Any], settings: dict[str, Any], trainer: Trainer, model: LightningModule, data: MEDSDataModule
) -> None:
    if "optimizer_states" not in checkpoint:
        raise ValueError(f"{settings['ckpt_path']} holds only weights, so it cannot be resumed.")
    check_vocabulary(checkpoint, data.vocabulary)
    data.match_age(saved_vocabulary(checkpoint).has_age)
    if position := checkpoint.get(type(data).__qualname__):
        data.load_state_dict(position)
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs < (position or checkpoint)["epoch"]:
        raise ValueError(f"The checkpoint is past trainer.max_epochs={trainer.max_epochs}. Raise it to go on.")
    if not checkpoint["meds"]["config"]:  # then only the weights can say whether it is the same model
        model.load_state_dict(checkpoint["state_dict"])


def check_changes(saved: dict[str, Any], settings: dict[str, Any], given: set[str]) -> str:
    """Refuse the changes that would make it another run unawares, and return the others as part of a sentence."""
    changes = differences(saved, settings) if saved else {}
    if fixed := [text for key, text in changes.items() if key.startswith(_FIXED) and key not in FREE]:
        raise ValueError(
            f"A resumed run keeps its model, loss, seed and views. The checkpoint has {', '.join(fixed)}. "
            "Repeat the overrides of its run."
        )
    refuse_unasked(changes, given)
    return ", ".join(text for key, text in changes.items() if not key.startswith(_UNSAID + _UNSAID_OF_OTHERS))


def refuse_unasked(changes: dict[str, str], typed: set[str]) -> None:
    unasked = [changes[key] for keys in _ON_REQUEST if typed.isdisjoint(keys) for key in keys if key in changes]
    if unasked:
        raise ValueError(
            f"The checkpoint has {', '.join(unasked)}, which changes the result. "
            "Give the value that you mean on the command line."
        )


def differences(saved: dict[str, Any], settings: dict[str, Any]) -> dict[str, str]:
    """Each key that differs, and the words for it."""
    old, new = ({key: value for key, value in leaves(node) if value is not None} for node in (saved, settings))
    return {
        key: f"{key}={old.get(key, 'null')} (now {new.get(key, 'null')})"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    }
