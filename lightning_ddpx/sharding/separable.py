"""Finds out whether an optimizer still does the same when it sees only some parameters, or only some rows."""

import copy
import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

log = logging.getLogger("lightning_ddpx")

_MIXING_ROWS = tuple(
    getattr(torch.optim, name) for name in ("LBFGS", "Adafactor", "Muon") if hasattr(torch.optim, name)
)


def check_parameters_are_separable(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS) or _changes_without(optimizer, [4]):
        raise ValueError(
            f"shard_optimizer=True cannot shard {type(optimizer).__name__}: its step for one parameter depends on the "
            "others. Use another optimizer, or shard_optimizer=False."
        )


def check_rows_are_separable(optimizer: Optimizer) -> None:
    if isinstance(optimizer, _MIXING_ROWS) or _changes_without(optimizer, [2, 4]):
        raise ValueError(
            f"{type(optimizer).__name__} mixes a matrix's rows in its step, and a rank has only some rows of a "
            "DistEmbedding. Give the table an optimizer that works element by element, such as AdamW."
        )


def _changes_without(optimizer: Optimizer, rows: Sequence[int]) -> bool:
    """Tries a copy of the optimizer on two small matrices, and on only these `rows` of them."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return False
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            whole, part = _first_rows_after_steps(optimizer, [4, 4]), _first_rows_after_steps(optimizer, rows)
    except Exception as error:  # it is the user's code, on parameters that it did not expect
        log.warning(
            f"{type(optimizer).__name__} could not be tried on a small example ({type(error).__name__}). It must not "
            "use statistics of several parameters if it is sharded, nor of several rows of a DistEmbedding."
        )
        return False
    return not torch.allclose(whole, part, rtol=1e-9, atol=0)


def _first_rows_after_steps(optimizer: Optimizer, rows: Sequence[int]) -> torch.Tensor:
    device, generator = optimizer.param_groups[0]["params"][0].device, torch.Generator().manual_seed(0)
    values = torch.randn((2, 5, 4, 3), dtype=torch.float64, generator=generator, device="cpu").to(device)
    parameters = [nn.Parameter(own[0, :count].clone()) for own, count in zip(values, rows, strict=False)]
    trial = type(optimizer).__new__(type(optimizer))
    plain = (bool, int, float, str, tuple, type(None))
    vars(trial).update({name: value for name, value in vars(optimizer).items() if isinstance(value, plain)})
    group = {name: value for name, value in optimizer.param_groups[0].items() if name not in ("params", "param_names")}
    # A warm-up may have set the rate to zero, at which any optimizer would pass.
    group = copy.deepcopy(group) | {"params": parameters, "lr": group.get("initial_lr") or group.get("lr") or 0.1}
    trial.__setstate__({"defaults": dict(optimizer.defaults), "state": defaultdict(dict), "param_groups": [group]})
    torch.default_generator.manual_seed(0)
    for step in range(1, 5):
        for parameter, own in zip(parameters, values, strict=False):
            parameter.grad = 10 * own[step, : len(parameter)]
        trial.step(lambda: 1.0)
    return parameters[0].detach()[:2]
