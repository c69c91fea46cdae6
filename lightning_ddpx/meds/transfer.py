"""Begin pre-training from another run's weights, perhaps on a cohort with other codes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_ddpx.meds.checkpoint import describe_encoder, has_built_in_encoder, saved_vocabulary
from lightning_ddpx.meds.vocabulary import Vocabulary, extend

_MAY_DIFFER = ("dropout", "decay_hours")  # they have no weights, and another cohort may want other values


def vocabulary_for(checkpoint: Mapping[str, Any], cohorts: Vocabulary) -> Vocabulary:
    """With the cohort's new codes, unless the encoder is the user's own: only our tables are known to grow by rows."""
    known = saved_vocabulary(checkpoint)
    return extend(known, cohorts) if has_built_in_encoder(checkpoint) else known


def take_weights(module: nn.Module, checkpoint: Mapping[str, Any]) -> list[str]:
    """Load what fits, and return the names of the rest. All of an encoder must fit. New codes keep their first rows."""
    theirs, ours = checkpoint["meds"]["encoder"], describe_encoder(getattr(module, "encoder", None))
    shapes = [
        {"kind": one["kind"], **{name: value for name, value in one["arguments"].items() if name not in _MAY_DIFFER}}
        for one in (theirs, ours)
    ]
    if shapes[0] != shapes[1]:
        raise ValueError(f"Its encoder is {shapes[0]}, but this run's is {shapes[1]}. Repeat its `model` overrides.")
    saved, state, fresh = checkpoint["state_dict"], module.state_dict(), []
    for name, first in state.items():
        is_required = name.startswith("encoder.") or not hasattr(module, "encoder")
        if name in saved and getattr(saved[name], "shape", None) == getattr(first, "shape", None):
            state[name] = saved[name]
        elif is_required and has_built_in_encoder(checkpoint):
            state[name] = torch.cat([saved[name].to(first.dtype), first[len(saved[name]) :]])
        elif is_required:
            raise ValueError(f"It has no `{name}` that fits this run's model. Repeat its `model` overrides.")
        else:
            fresh.append(name)
    module.load_state_dict(state)
    return fresh
