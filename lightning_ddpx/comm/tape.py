"""Lets a rank without a loss run the backward of its collectives, since others' losses may depend on its rows."""

import torch
from torch import Tensor

from lightning_ddpx.comm.graph import walk_back

Mark = tuple[str, int]  # a collective's team, and the number of its call


class Tape:
    """For each differentiable collective of one forward, a zero whose backward passes through it."""

    def __init__(self) -> None:
        self._zeros: list[tuple[Mark, Tensor]] = []

    def record(self, mark: Mark, result: Tensor) -> None:
        self._zeros.append((mark, torch.atleast_1d(result)[:0].sum().real))

    def take(self) -> list[tuple[Mark, Tensor]]:
        """Leaves it empty, so that it keeps no graph alive."""
        zeros, self._zeros = self._zeros, []
        return zeros


def marks_behind(loss: Tensor) -> set[Mark]:
    """Those of the collectives whose backward `loss.backward()` will enter."""
    return {node.collective_mark for node, _ in walk_back([loss]) if hasattr(node, "collective_mark")}
