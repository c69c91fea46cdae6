"""Finds out whether an optimizer still does the same when it sees only some parameters, or only some rows."""

import copy
import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

log = logging.getLogger("lightning_ddpx")

Group = dict[str, Any]
_MIXING_ROWS = tuple(
    getattr(torch.optim, name) for name in ("LBFGS", "Adafactor", "Muon") if hasattr(torch.optim, name)
)
_TRIAL_STEPS = 24  # optimizers that learn their rate need a few before it moves


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def check_parameters_are_separable(optimizer: Optimizer) -> None:
    if callable(getattr(optimizer, "eval", None)):  # the schedule-free ones
        reason = "its eval() changes weights by state that only their owner would have"
    elif isinstance(optimizer, LBFGS) or _changes_without(optimizer, optimizer.param_groups, [4]):
        reason = "its step for one parameter depends on the others"
    else:
        return
    raise ValueError(
        f"shard_optimizer=True cannot shard {type(optimizer).__name__}: {reason}. Use another optimizer, or "
        "shard_optimizer=False."
    )


def check_rows_are_separable(optimizer: Optimizer, groups: Sequence[Group]) -> None:
    if isinstance(optimizer, _MIXING_ROWS) or _changes_without(optimizer, groups, [2, 4]):
        raise ValueError(
            f"{type(optimizer).__name__} mixes a matrix's rows in its step, and a rank has only some rows of a "
            "DistEmbedding. Give the table an optimizer that works element by element, such as AdamW."
        )


def _changes_without(optimizer: Optimizer, groups: Sequence[Group], rows: Sequence[int]) -> bool:
    """Tries a copy of the optimizer, with each group's options, on two small matrices and on only these `rows`."""
    if is_torchs(optimizer):
        return False
    # Layer-wise rates make many groups that differ in nothing else.
    kinds = {repr(_options(group) | {"lr": 0, "initial_lr": 0}): group for group in groups if group["params"]}
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            return not all(
                torch.allclose(_trial(optimizer, group, [4, 4]), _trial(optimizer, group, rows), rtol=1e-9, atol=0)
                for group in kinds.values()
            )
    except Exception as error:  # it is the user's code, on parameters that it did not expect
        log.warning(
            f"{type(optimizer).__name__} could not be tried on a small example ({type(error).__name__}). It must not "
            "use statistics of several parameters if it is sharded, nor of several rows of a DistEmbedding."
        )
        return False


def _options(group: Group) -> Group:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _trial(optimizer: Optimizer, group: Group, rows: Sequence[int]) -> torch.Tensor:
    """How far the first two rows move."""
    device, generator = group["params"][0].device, torch.Generator().manual_seed(0)
    values = torch.randn((2, 2 + _TRIAL_STEPS, 4, 3), dtype=torch.float64, generator=generator, device="cpu").to(device)
    parameters = [nn.Parameter(own[0, :count].clone()) for own, count in zip(values, rows, strict=False)]
    trial = type(optimizer).__new__(type(optimizer))
    plain = (bool, int, float, str, tuple, type(None))
    vars(trial).update({name: value for name, value in vars(optimizer).items() if isinstance(value, plain)})
    # A warm-up may have set the rate to zero, at which any optimizer would pass.
    rate = group.get("initial_lr") or group.get("lr") or 0.1
    group = copy.deepcopy(_options(group)) | {"params": parameters, "lr": rate}
    trial.__setstate__({"defaults": dict(optimizer.defaults), "state": defaultdict(dict), "param_groups": [group]})
    getattr(trial, "train", lambda: None)()
    torch.default_generator.manual_seed(0)
    for step in range(_TRIAL_STEPS):
        for parameter, own in zip(parameters, values, strict=False):
            parameter.grad = (10 * own[1] + 3 * own[2 + step])[: len(parameter)]  # a steady direction, and noise
        trial.step(lambda: 1.0)
    return parameters[0].detach()[:2]
