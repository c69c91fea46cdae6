"""Bounds the rows of a table's gradient that are not zero, without reading it, which would make the host wait."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from lightning_ddpx._torch import count_saved_indices, count_writes, current_backward, current_node, has_gradient_hooks
from lightning_ddpx.comm.graph import walk_back

_EMBEDDING, _BAG = "EmbeddingBackward0", "EmbeddingBagBackward0"
_HANDLE = "lightning_ddpx.lookup_hook"


@dataclass
class _Sum:
    """Of the gradients that one table's lookups have given in one backward."""

    backward: int
    witness: Tensor  # shares the first gradient's count of writes, but not its memory
    writes: int  # what that count is if only the other lookups were added
    rows: int | None = 0


class Lookups:
    """Autograd adds a parameter's later gradients to its first in place, and then makes that tensor its `grad`.

    So if `grad` is the first lookup's tensor, written to once for each further lookup, then nothing else is in it: no
    penalty, no tied use and no earlier backward. The graph alone cannot show that, since a loss may have more behind it
    than the outputs that we see.
    """

    def __init__(self) -> None:
        self._sums: dict[int, _Sum] = {}  # by the id of the table

    def watch(self, tables: Collection[int], outputs: Sequence[Tensor]) -> None:
        """The lookups behind `outputs`, in the tables with these ids."""
        for node, edges in walk_back(outputs):
            if type(node).__name__ in (_EMBEDDING, _BAG) and _HANDLE not in node.metadata:
                table = id(getattr(edges[0][0], "variable", None))
                if table in tables:
                    node.metadata[_HANDLE] = node.register_hook(partial(self._add, table))

    def take_bound(self, table: Tensor) -> int | None:
        """At the end of a backward. None if the gradient may hold anything else."""
        found = self._sums.pop(id(table), None)
        if found is None or found.backward != current_backward() or table.grad is None:
            return None
        if has_gradient_hooks(table):  # a write through `.data` is not counted
            return None
        if count_writes(found.witness) != found.writes:
            return None
        increment_version(table.grad)  # which the witness sees only if that is the same tensor
        return found.rows if count_writes(found.witness) > found.writes else None

    def _add(self, table: int, gradients: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
        gradient = gradients[0]
        if gradient is None or gradient.is_sparse or incoming[0] is None:
            return
        found = self._sums.get(table)
        if found is not None and found.backward == current_backward():
            found.writes += 1
        else:
            witness = gradient.detach()
            witness.data = witness.new_empty(0)  # autograd adds in place only to memory that nobody else holds
            found = self._sums[table] = _Sum(current_backward(), witness, count_writes(witness))

        node: Any = current_node()
        rows = incoming[0].shape[:-1].numel() if type(node).__name__ == _EMBEDDING else count_saved_indices(node)
        has_other_hooks = len(node.metadata[_HANDLE].hooks_dict_ref()) > 1  # which may have changed the gradient
        found.rows = None if has_other_hooks or rows is None or found.rows is None else found.rows + rows
