"""Tells the reducer what autograd does: when a backward pass starts and ends, and which gradients arrive."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_ddpx._torch import after_backward, current_backward, current_node
from lightning_ddpx.comm.team import Team

_IS_WEIGHED = "lightning_ddpx.is_weighed"


class BackwardHooks:
    """Always armed, so any backward is seen: a bare `loss.backward()`, several in a step, one inside a forward.

    A pass may begin before a vote has confirmed this rank's weight. The gradients that it has left by then are weighed
    afterwards, which works only if they have not been added to earlier ones.
    """

    def __init__(
        self,
        team: Team,
        parameters: Sequence[Tensor],
        on_start: Callable[[], None],
        on_gradient: Callable[[int], None],
        on_end: Callable[[], None],
    ) -> None:
        self._team, self._parameters = team, parameters
        self._on_start, self._on_gradient, self._on_end = on_start, on_gradient, on_end
        self._passes: list[int] = []  # the outermost first
        self._weight = 1.0
        self._is_ahead_of_vote = False
        self._stop_weighing = contextlib.ExitStack()
        # Hooks on the accumulating node run after the user's own. Frozen parameters get one too, for when they thaw.
        self.nodes = {
            index: _accumulator(parameter)
            for index, parameter in enumerate(parameters)
            if parameter.is_floating_point() or parameter.is_complex()
        }
        self._handles = [node.register_hook(partial(self._accumulated, index)) for index, node in self.nodes.items()]

    def started(self, *_: Any) -> None:
        """Called from inside a backward pass: have it end with `on_end`."""
        if (number := current_backward()) not in self._passes:
            self._passes.append(number)
            after_backward(self._ended)
            if len(self._passes) == 1:
                self._begin()

    def is_in_inner_pass(self) -> bool:
        return current_backward() != self._passes[0]

    def forget_failed_passes(self) -> None:
        self._passes.clear()
        self._is_ahead_of_vote = False

    def weigh(self, weight: float) -> None:
        """Multiply this rank's gradients from now on. With 0 they are dropped, even if they are not finite."""
        if weight == 1:
            self._stop_weighing.close()
        elif self._weight == 1:
            for node in self.nodes.values():
                if not node.metadata.get(_IS_WEIGHED):  # two wrappers may share a parameter
                    node.metadata[_IS_WEIGHED] = True
                    self._stop_weighing.callback(node.metadata.pop, _IS_WEIGHED)
                    self._stop_weighing.callback(node.register_prehook(self._weighed).remove)
                    if self._is_ahead_of_vote and node.variable.grad is not None:
                        node.variable.grad = node.variable.grad * weight  # not in place: the graph may share it
        self._weight = weight

    def remove(self) -> None:
        self.weigh(1)
        for handle in self._handles:
            handle.remove()
        self.nodes, self._handles = {}, []

    def _begin(self) -> None:
        control = self._team.world.control
        gradients = map(attrgetter("grad"), self._parameters)
        self._is_ahead_of_vote = control.has_deferred and all(map(is_, gradients, repeat(None)))
        self._on_start()
        control.send_held()
        if not self._is_ahead_of_vote:
            control.settle()

    def _weighed(self, gradients: tuple[Tensor | None]) -> tuple[Tensor | None]:
        (gradient,) = gradients
        return (gradient * self._weight if self._weight and gradient is not None else None,)

    def _accumulated(self, index: int, _: Any, gradients: tuple[Tensor | None]) -> None:
        if current_backward() not in self._passes:
            weight, parameter = self._weight, self._parameters[index]
            self.started()
            if self._weight != weight and not self._is_ahead_of_vote and gradients[0] is not None:
                # It was added before the vote had changed its weight.
                parameter.grad = parameter.grad + gradients[0] * (self._weight - weight)  # type: ignore[operator]
        if self._weight:
            self._on_gradient(index)

    def _ended(self) -> None:
        if (outer := current_node()) is not None:
            # Only a pass inside another has ended, as under reentrant checkpointing. Wait for the one around it.
            def resume(*_: Any) -> None:
                handle.remove()
                self.started()

            handle = outer.register_hook(resume)
            return
        self._passes.clear()
        self._team.settle()
        self._is_ahead_of_vote = False
        self._on_end()


def _accumulator(parameter: Tensor) -> Any:
    with _trainable(parameter), torch.enable_grad():
        return get_gradient_edge(parameter).node


@contextlib.contextmanager
def _trainable(parameter: Tensor) -> Iterator[None]:
    before = parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        yield
    finally:
        parameter.requires_grad_(before)
