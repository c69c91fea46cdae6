"""The differentiable collectives as methods."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Answers, Call, Filler, StandIn
from lightning_ddpx.comm.gather import all_gather_with_grad, all_reduce_with_grad, local_rows
from lightning_ddpx.comm.groups import find_team, working_alone
from lightning_ddpx.comm.team import Team
from lightning_ddpx.trainer.private.compat import is_running_alone

T = TypeVar("T")


class GatherMixin:
    """For any module, under any strategy, and on one device."""

    def all_gather_with_grad(self, data: T, group: dist.ProcessGroup | None = None) -> T:
        """Every rank's rows in rank order, for a tensor or for each tensor in a list, tuple or dict."""
        return _apply(self, all_gather_with_grad, data, group)

    def all_reduce_with_grad(self, data: T, group: dist.ProcessGroup | None = None) -> T:
        """The sum over the ranks, for a tensor or for each tensor in a list, tuple or dict."""
        return _apply(self, all_reduce_with_grad, data, group)

    @torch.compiler.disable
    def local_rows(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> slice:
        """Where this rank's rows lie in `self.all_gather_with_grad(tensor)`. Every rank must call it."""
        with working_alone(is_running_alone(self)):
            return local_rows(tensor, group)


@torch.compiler.disable
def _apply(owner: object, collective: Callable[..., Tensor], data: Any, group: dist.ProcessGroup | None) -> Any:
    with working_alone(is_running_alone(owner)):
        team = find_team(group)
        if team.size == 1:
            return data
        if isinstance(data, Mapping | list | tuple):
            _check_outlines(team, team.exchange(_OUTLINES, _outline(data)))
        return _map(partial(collective, group=group), data)


def _map(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    if isinstance(data, Mapping):
        result: Any = copy.copy(data) if isinstance(data, dict) else dict(data)
        for key in sorted(data, key=str):  # ranks may have built their dicts in different orders
            result[key] = _map(function, data[key])
        return result
    if isinstance(data, list | tuple):
        items = [_map(function, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return None if data is None else function(data)


def _outline(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {str(key): _outline(value) for key, value in data.items()}
    return [_outline(item) for item in data] if isinstance(data, list | tuple) else type(data).__name__.lower()


def _check_outlines(team: Team, outlines: Answers[Any]) -> None:
    if difference := first_difference(outlines.with_fillers):
        raise ValueError(
            f"Rank {difference.first_rank} passed {difference.first} to a collective but rank {difference.rank} passed "
            f"{difference.other}."
        )


_OUTLINES: Call[Any] = Call(
    "a collective on a list, tuple or dict", filler=Filler.LEFT_OUT, idle=StandIn(_check_outlines)
)
