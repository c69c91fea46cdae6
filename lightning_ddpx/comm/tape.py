"""Lets a rank without a loss run the backward of its collectives, since others' losses may depend on its rows."""

from typing import Any

from torch import Tensor

Mark = tuple[str, int]  # a collective's team, and the number of its round


class Tape:
    """For each differentiable collective of one forward, a zero whose backward passes through it."""

    def __init__(self) -> None:
        self._zeros: list[tuple[Mark, Tensor]] = []

    def record(self, mark: Mark, result: Tensor) -> None:
        self._zeros.append((mark, result.reshape(-1)[:0].sum().real))

    def take(self) -> list[tuple[Mark, Tensor]]:
        """Leaves it empty, so that it keeps no graph alive."""
        zeros, self._zeros = self._zeros, []
        return zeros


def marks_behind(loss: Tensor) -> set[Mark]:
    """Those of the collectives whose backward `loss.backward()` will enter."""
    seen: set[Any] = set()
    todo = [loss.grad_fn]
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo += [earlier for earlier, _ in node.next_functions]
    return {node.collective_mark for node in seen if hasattr(node, "collective_mark")}
