"""What makes a checkpoint stand alone, and how it is opened: as plain data, of which nothing is imported or called."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_ddpx.meds.pooled import PooledEncoder
from lightning_ddpx.meds.transformer import TripletTransformer
from lightning_ddpx.meds.vocabulary import Vocabulary, describe_difference

FORMAT_VERSION = 2
"""Of `checkpoint["meds"]`. Keys may be added without raising it, unless a reader that ignores them would go wrong."""

_ENCODERS: dict[str, type[nn.Module]] = {"pooled": PooledEncoder, "transformer": TripletTransformer}


def load_encoder(path: str | os.PathLike[str], encoder: nn.Module | None = None) -> tuple[nn.Module, Vocabulary]:
    """A checkpoint's encoder, in eval mode, on the CPU and in the precision it was saved in, and its vocabulary.

    Args:
        encoder: The module to load the weights into. Needed for a class of your own, which a file may not choose.
    """
    checkpoint = read_checkpoint(path)
    encoder = new_encoder(checkpoint) if encoder is None else encoder
    load_weights(encoder, checkpoint)
    return encoder.eval(), saved_vocabulary(checkpoint)


def read_plain_data(path: str | os.PathLike[str]) -> Any:
    if not (path := Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"Cannot open the checkpoint: there is no file {path}.")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
        raise ValueError(f"{path} is damaged, unreadable, or not a checkpoint of plain data.") from error


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    checkpoint = read_plain_data(path)
    if isinstance(checkpoint, dict) and "finetuning" in checkpoint:
        raise ValueError(f"{path} is the state of a fine-tuning run, for resume=auto. Its model is in best.ckpt.")
    if not isinstance(checkpoint, dict) or not {"meds", "state_dict"} <= checkpoint.keys():
        raise ValueError(f"{path} is not a checkpoint of MEDS pre-training.")
    saved_vocabulary(checkpoint)
    return checkpoint


def describe_run(module: object, vocabulary: Vocabulary, data: object, config: Mapping[str, Any]) -> dict[str, Any]:
    """The entry `checkpoint["meds"]`."""
    encoder = describe_encoder(getattr(module, "encoder", None))
    return {
        # The lowest that is read correctly, so that earlier releases open what they can.
        "format_version": FORMAT_VERSION if vocabulary.has_age or "snapshots" in encoder["arguments"] else 1,
        "vocabulary": vocabulary.state_dict(),
        "encoder": encoder,
        "max_events": getattr(data, "max_events", None),
        "train_digest": getattr(data, "train_digest", None),
        "seen": getattr(data, "seen", None),
        "config": config,
    }


def saved_vocabulary(checkpoint: Mapping[str, Any]) -> Vocabulary:
    if "meds" not in checkpoint:
        raise ValueError("The checkpoint holds no MEDS vocabulary, so it is not one of MEDS pre-training.")
    if (version := checkpoint["meds"]["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version}, but this lightning_ddpx reads only up to {FORMAT_VERSION}. "
            "Upgrade it."
        )
    return Vocabulary.from_state_dict(checkpoint["meds"]["vocabulary"])


def check_vocabulary(checkpoint: Mapping[str, Any], vocabulary: Vocabulary) -> None:
    if difference := describe_difference(saved_vocabulary(checkpoint), vocabulary):
        raise ValueError(
            f"The checkpoint was trained with another vocabulary: {difference}. "
            "Use the data and the train split that it was trained on. To begin a new run from its weights, the "
            "command line has init_from."
        )


def has_built_in_encoder(checkpoint: Mapping[str, Any]) -> bool:
    return checkpoint["meds"]["encoder"]["kind"] in _ENCODERS


def new_encoder(checkpoint: Mapping[str, Any], **changes: Any) -> nn.Module:
    """An untrained encoder of the checkpoint's kind and shape. Its tables are whole, however they were trained."""
    saved = checkpoint["meds"]["encoder"]
    if not has_built_in_encoder(checkpoint):
        raise ValueError(
            f"The checkpoint's encoder is {saved['kind']}, which is not built in, and nothing is imported because a "
            "file names it. Build one and pass it: load_encoder(path, encoder)."
        )
    return _ENCODERS[saved["kind"]](len(saved_vocabulary(checkpoint)), **saved["arguments"] | changes)


def load_weights(encoder: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    saved = checkpoint["state_dict"]
    weights = {key.removeprefix("encoder."): saved[key] for key in saved if key.startswith("encoder.")}
    if any(getattr(tensor, "dtype", None) == torch.float64 for tensor in weights.values()):
        encoder.double()
    try:
        encoder.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"The weights of the checkpoint's `encoder` do not fit. {cause}") from error


def describe_encoder(encoder: Any) -> dict[str, Any]:
    """Read from the module itself, so that it holds for a run without a config too."""
    kind = next((name for name, known in _ENCODERS.items() if type(encoder) is known), None)
    if kind is None:
        return {"kind": f"{type(encoder).__module__}.{type(encoder).__qualname__}", "arguments": {}}
    dropout = next(layer.p for layer in encoder.modules() if isinstance(layer, nn.Dropout))
    arguments: dict[str, Any] = {"width": int(encoder.width), "dropout": float(dropout)}
    if kind == "pooled":
        arguments["decay_hours"] = encoder.decay_hours and float(encoder.decay_hours)
        arguments |= {"snapshots": int(encoder.snapshots)} if encoder.snapshots else {}
    else:
        arguments |= {"layers": len(encoder.layers), "heads": int(encoder.layers[0].self_attn.num_heads)}
    return {"kind": kind, "arguments": arguments}
