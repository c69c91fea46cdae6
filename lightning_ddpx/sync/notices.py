"""What rank 0 tells the user about parameters that the sync does not serve."""

import logging
import warnings
from collections.abc import Container, Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

log = logging.getLogger("lightning_ddpx")

_MOST_NAMES = 20


def warn_of_strays(module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    known = set(map(id, module.parameters()))
    stepped = [one for optimizer in optimizers for group in optimizer.param_groups for one in group["params"]]
    if strays := [one for one in stepped if id(one) not in known and one.requires_grad]:
        warnings.warn(
            f"An optimizer holds {len(strays)} parameter(s) that are not part of the module, the first of shape "
            f"{tuple(strays[0].shape)}. Their gradients are not averaged, so they will differ between ranks.",
            stacklevel=2,
        )


def name_unused(parameters: Mapping[str, Tensor], never_used: Container[int], syncs: int) -> None:
    """`never_used` holds positions in `parameters`."""
    names = [name for index, (name, one) in enumerate(parameters.items()) if index in never_used and one.requires_grad]
    if names:
        listed = ", ".join(names[:_MOST_NAMES])
        if len(names) > _MOST_NAMES:
            listed += f" and {len(names) - _MOST_NAMES} more"
        log.warning(f"Unused parameters: no rank had a gradient for {listed} in the first {syncs} steps.")
