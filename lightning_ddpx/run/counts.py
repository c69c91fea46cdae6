"""Turns losses that are means over different numbers of things into one mean, across ranks and accumulation."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from lightning_ddpx._torch import multiply_each
from lightning_ddpx.comm.agree import Problem, first_difference, raise_first
from lightning_ddpx.comm.graph import walk_back
from lightning_ddpx.comm.team import Team

KEY = "averaged_over"
ON_DEVICE = "on the device"

Number = float | Tensor
Told = float | str | Problem | None  # what a rank says of its count

# Where a count on a device is zero, only gradients near the loss are cleared of NaN, and only those that cost little.
_NODES_NEAR_LOSS = 16
_SMALL_GRADIENT = 2**20


class Loss(NamedTuple):
    """What a training step gave."""

    value: Tensor | None
    averaged_over: Any = None


def tell(count: Any, rank: int) -> Told:
    """Reading a tensor on a device would make the host wait, so its value is neither told nor checked."""
    if count is None:
        return None
    if isinstance(count, Tensor) and count.numel() == 1:
        if not count.is_cpu:
            return ON_DEVICE
        count = count.item()
    if isinstance(count, Real) and 0 <= float(count) < math.inf:
        return float(count)
    shown = f"a tensor of shape {tuple(count.shape)}" if isinstance(count, Tensor) else repr(count)
    return Problem(ValueError, f"{KEY} must be one number that is not negative, but rank {rank} returned {shown}.")


def refuse_in_manual_step(output: Any) -> Problem | None:
    if not isinstance(output, Mapping) or output.get(KEY) is None:
        return None
    return Problem(ValueError, f"{KEY} needs automatic optimization: a manual step has run its backward by then.")


class RunningMean:
    """After each backward, the gradients are those of the mean over all things since they were cleared.

    The earlier ones are scaled down before a backward, and not the sum at the end. So hooks and clipping see the final
    gradient, a sharded sync needs no further pass, and half precision works at the scale of a mean.
    """

    def __init__(self, team: Team, device: torch.device) -> None:
        self._team, self._device = team, device
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self._total: Number = 0.0
        self._is_counted: bool | None = None  # whether the losses so far came with counts

    def restart(self) -> None:
        """The gradients are about to be cleared."""
        self._total, self._is_counted = 0.0, None

    def add(self, told: Mapping[int, Told], mine: Any, parameters: Iterable[Tensor]) -> Number | None:
        """The share of one thing in the new mean, or None without counts. All ranks call it together.

        Args:
            told: Of each contributor.
        """
        raise_first(one for one in told.values() if isinstance(one, Problem))
        if difference := first_difference(told, key=lambda one: one is None):
            ranks = difference.first_rank, difference.rank
            with_it, without = ranks if difference.other is None else ranks[::-1]
            raise ValueError(f"training_step returned {KEY} on rank {with_it} but not on rank {without}.")
        is_counted, was_counted = None not in told.values(), self._is_counted
        if was_counted not in (None, is_counted):
            raise ValueError(f"training_step returned {KEY} for only some of the batches of one optimizer step.")
        self._is_counted = is_counted
        if not is_counted:
            return None

        before, self._total = self._total, self._total + self._add_up(told, mine)
        share = 1 / (self._total + (self._total == 0))
        if was_counted:
            _scale_gradients(parameters, before * share)
        return share

    def weigh(self, loss: Tensor, count: Any, factor: Number) -> Tensor:
        """The sum that `loss` is the mean of, times `factor`. A mean of nothing adds nothing, though it is NaN."""
        if isinstance(count, Tensor) and not count.is_cpu:
            count = count.detach().reshape(()).to(self._dtype)
            is_empty: Any = count == 0
            for node in islice(_nodes_behind(loss), _NODES_NEAR_LOSS):
                hides_graph = node is loss.grad_fn and isinstance(node, BackwardCFunction)  # as a compiled step does
                node.register_hook(partial(_drop_nan, is_empty, math.inf if hides_graph else _SMALL_GRADIENT))
        else:
            count = float(count.detach() if isinstance(count, Tensor) else count)
            is_empty = loss.new_full((), count == 0, dtype=torch.bool)  # `where` would wait to copy one from the host
            for node in _nodes_behind(loss) if count == 0 else ():
                node.register_hook(partial(_drop_nan, torch.tensor(True), math.inf))
        weighed = loss * (count * factor)
        return torch.where(is_empty, 0, weighed).to(loss.dtype)

    def _add_up(self, told: Mapping[int, Any], mine: Any) -> Number:
        if ON_DEVICE not in told.values():
            return sum(told.values())
        total = torch.zeros(1, dtype=self._dtype, device=self._device)
        if self._team.rank in told:
            total += mine.detach().reshape(()) if told[self._team.rank] == ON_DEVICE else told[self._team.rank]
        if self._team.size > 1:
            self._team.transport(self._device).reduce(total, "sum")
        return total[0]


@torch.no_grad()
def _scale_gradients(parameters: Iterable[Tensor], factor: Number) -> None:
    # Autograd may give two parameters one tensor, which must not be scaled twice.
    kinds: dict[tuple, dict[int, Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient * (factor.to(gradient.device) if isinstance(factor, Tensor) else factor)
        else:
            kinds.setdefault((gradient.device, gradient.dtype), {})[gradient.data_ptr()] = gradient
    for (device, dtype), gradients in kinds.items():
        multiply_each(list(gradients.values()), factor.to(device, dtype) if isinstance(factor, Tensor) else factor)


def _nodes_behind(loss: Tensor) -> Iterator[Node]:
    """The nearest first, without those that outlive the step because they accumulate a parameter's gradient."""
    return (node for node, _ in walk_back([loss]) if not hasattr(node, "variable"))


def _drop_nan(is_empty: Tensor, largest: float, gradients: tuple, _: tuple) -> tuple:
    """Zero times a division by zero is NaN. Other values stay: other ranks' losses may depend on this rank's rows."""

    def cleared(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse or gradient.numel() > largest:
            return gradient
        if gradient.is_cpu and not is_empty.is_cpu:  # the host would have to wait
            return gradient
        return torch.where(gradient.isnan() & is_empty, 0, gradient)

    return tuple(map(cleared, gradients))
