"""Make the encoder that a task after pre-training runs: a checkpoint's, or a new one."""

from typing import Any

import torch
from torch import nn

from lightning_ddpx.cli.inputs import seed
from lightning_ddpx.cli.resume import FREE, differences
from lightning_ddpx.cli.settings import build
from lightning_ddpx.meds import Vocabulary
from lightning_ddpx.meds.checkpoint import has_built_in_encoder, load_weights, new_encoder, saved_vocabulary


def saved_encoders(checkpoint: dict[str, Any], settings: dict[str, Any], chosen: set[str]) -> dict[str, nn.Module]:
    """The checkpoint's encoder as `pretrained`, and as it began, `untrained`."""
    pretrained, untrained = (_initial_encoder(checkpoint, settings, chosen) for _ in range(2))
    load_weights(pretrained, checkpoint)
    if any(parameter.dtype == torch.float64 for parameter in pretrained.parameters()):
        untrained.double()
    return {"pretrained": pretrained, "untrained": untrained}


def configured_encoder(settings: dict[str, Any], vocabulary: Vocabulary) -> nn.Module:
    """An untrained one, with whole tables."""
    if not (node := settings["model"].get("encoder")):
        raise ValueError(f"task={settings['task']} needs a model that was given a `model.encoder`.")
    whole = {"sharded": False} if "sharded" in node else {}
    return build("model.encoder", node, vocabulary_size=len(vocabulary), **whole)


def changes_dropout(settings: dict[str, Any], chosen: set[str]) -> bool:
    """Otherwise an encoder is fine-tuned with the dropout of its pre-training."""
    return settings["task"] == "finetune" and not chosen.isdisjoint(["model.dropout", "model.encoder.dropout"])


def _initial_encoder(checkpoint: dict[str, Any], settings: dict[str, Any], chosen: set[str]) -> nn.Module:
    """The encoder that pre-training began with. A class is imported only if the user's own config names it."""
    saved, node = checkpoint["meds"]["config"], settings["model"].get("encoder") or {}
    seed(saved.get("seed", settings["seed"]))
    if has_built_in_encoder(checkpoint):
        recorded = saved or {"model": {"encoder": checkpoint["meds"]["encoder"]["arguments"]}}
        # What the user has chosen for the encoder must be true of it. Our defaults need not be.
        asked = [key for key in chosen if key.startswith("model.encoder") and (saved or not key.endswith("_target_"))]
        asked += ["model.encoder._target_"] if saved and "model" in chosen else []
        if changed := _changed(recorded, settings, *asked):
            raise ValueError(f"The encoder comes from the checkpoint, which has {changed}.")
        return new_encoder(checkpoint, **({"dropout": node["dropout"]} if changes_dropout(settings, chosen) else {}))
    if saved and (changed := _changed(saved, settings, "model.encoder.")):
        raise ValueError(
            f"The checkpoint's encoder is {checkpoint['meds']['encoder']['kind']}, and nothing is imported because a "
            f"file names it. Repeat the --config-dir and `model` overrides of its run. It has {changed}."
        )
    return configured_encoder(settings, saved_vocabulary(checkpoint))


def _changed(saved: dict[str, Any], settings: dict[str, Any], *prefixes: str) -> str:
    changes = differences(saved, settings)
    return ", ".join(text for key, text in changes.items() if key.startswith(prefixes) and key not in FREE)
