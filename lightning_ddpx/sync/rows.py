"""Averages an embedding table's dense gradient by sending only its rows that are not zero."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from lightning_ddpx._torch import assert_on_device, own_parameters
from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transports.base import Transport, as_bytes, bytes_in_row
from lightning_ddpx.sync import plan
from lightning_ddpx.sync.bucket import LoneBucket
from lightning_ddpx.sync.lookups import Lookups
from lightning_ddpx.sync.report import Verdict

PATIENCE = 8  # after going whole in this many consecutive syncs, a table is left to the buckets


def find_tables(module: nn.Module) -> set[int]:
    """The ids of the dense embeddings' weights, but for those that a layer of another kind shares."""
    tables: set[int] = set()
    others: set[int] = set()
    for part in module.modules():
        is_table = isinstance(part, nn.Embedding | nn.EmbeddingBag) and not part.sparse
        for name, parameter in own_parameters(part).items():
            (tables if is_table and name == "weight" else others).add(id(parameter))
    return tables - others


class RowSync:
    """To the reducer these gradients are leftovers, each with a count of its rows if they are certain and few.

    Args:
        tables: The ids of the parameters to consider.
    """

    def __init__(
        self, team: Team, parameters: list[Tensor], tables: Collection[int], transport: Callable[..., Transport]
    ) -> None:
        self._team, self._parameters, self._transport = team, parameters, transport
        limits = {index: self._find_limit(one) for index, one in enumerate(parameters) if id(one) in tables}
        self.limits = {index: limit for index, limit in limits.items() if limit > 0}  # of those not yet given up
        self._lookups = Lookups()
        self._rows: dict[int, Tensor] = {}  # this rank's, in this sync
        self.times_whole: Counter[int] = Counter()

    def note_forward(self, outputs: Sequence[Tensor]) -> None:
        tables = [self._parameters[index] for index in self.limits]
        if watched := {id(table) for table in tables if table.requires_grad and not table.is_cpu}:
            self._lookups.watch(watched, outputs)

    def count_rows(self) -> dict[int, int]:
        """For this rank's report."""
        found = {index: self._find_rows(self._parameters[index], limit) for index, limit in self.limits.items()}
        self._rows = {index: rows for index, rows in found.items() if rows is not None}
        return {index: len(rows) for index, rows in self._rows.items()}

    @torch.no_grad()
    def average(self, verdict: Verdict) -> list[int]:
        """Returns the leftovers that it has seen to."""
        indices = [index for index in self.limits if verdict.leftovers.get(index) == 0]
        by_device: dict[torch.device, dict[int, list[int]]] = {}
        for index in indices:
            if index in verdict.rows:
                by_device.setdefault(self._parameters[index].device, {})[index] = verdict.rows[index]
                self.times_whole[index] = 0
            else:
                self._average_whole(index)
                self.times_whole[index] += 1
        for device, counts in by_device.items():
            self._average_rows(device, counts)
        return indices

    def give_up(self) -> list[int]:
        """The tables that keep going whole. They are no longer its business."""
        indices = [index for index in self.limits if self.times_whole[index] >= PATIENCE]
        for index in indices:
            del self.limits[index]
        return indices

    def _find_limit(self, table: Tensor) -> int:
        is_plain = type(table) is nn.Parameter and table.is_floating_point() and table.is_contiguous()
        if not is_plain or table.dim() != 2 or table.nbytes < plan.SMALLEST_TABLE_BYTES:
            return 0
        transport, size = self._transport(table.device), self._team.size
        if transport.shares_memory:
            return 0
        return plan.most_rows(len(table), bytes_in_row(table), size, plan.latency_bytes(transport.name, size))

    def _find_rows(self, table: Tensor, limit: int) -> Tensor | None:
        """Distinct rows, outside of which the gradient is zero."""
        if table.grad is None or table.grad.is_sparse:
            return None
        if table.is_cpu:
            rows = _mark_rows(table.grad).nonzero().squeeze(1)
            return rows if len(rows) <= limit else None
        bound = self._lookups.take_bound(table)
        if bound is None or bound > limit:
            return None
        marks = _mark_rows(table.grad)
        assert_on_device(marks.count_nonzero() <= bound, "An embedding's gradient was changed during backward.")
        return marks.topk(bound, sorted=False).indices  # rows of zeros make up the number

    def _average_whole(self, index: int) -> None:
        """With the bits that the table's bucket would give."""
        table = self._parameters[index]
        if table.grad is not None and table.grad.is_sparse:
            table.grad = table.grad.to_dense()
        bucket = self._packed(index)
        wait = self._transport(table.device).start_average([bucket.buffer], background=False)
        wait()
        bucket.give_gradients(except_for=())

    def _average_rows(self, device: torch.device, counts: Mapping[int, Sequence[int]]) -> None:
        """In one gather. A rank's part holds, table after table, its rows' indices and then their values."""
        gradients, mine = {}, []
        for index in counts:
            bucket = self._packed(index)
            gradients[index] = gradient = bucket.views[0]
            bucket.give_gradients(except_for=())
            rows = self._rows.get(index, gradient.new_empty(0, dtype=torch.long))
            # Dividing first keeps half precision from overflowing.
            mine += [as_bytes(rows.contiguous()), as_bytes(gradient.index_select(0, rows).div_(self._team.size))]
            gradient.index_fill_(0, rows, 0)

        widths = {index: (plan.INDEX_BYTES, bytes_in_row(gradient)) for index, gradient in gradients.items()}
        ranks = range(self._team.size)
        sizes = [[counts[index][rank] * width for index in counts for width in widths[index]] for rank in ranks]
        if not any(map(any, sizes)):
            return
        gathered = self._transport(device).gather(torch.cat(mine), list(map(sum, sizes)))
        parts = iter(gathered.split([size for theirs in sizes for size in theirs]))
        # One rank at a time, whose rows are distinct, since a GPU adds to one row in no fixed order.
        for _ in ranks:
            for gradient in gradients.values():
                rows, values = _read(next(parts), torch.long), _read(next(parts), gradient.dtype)
                gradient.index_add_(0, rows, values.view(len(rows), gradient.shape[1]))

    def _packed(self, index: int) -> LoneBucket:
        """It holds a gradient that may be written to, of zeros if there was none."""
        table = self._parameters[index]
        bucket = LoneBucket([index], [table], self._transport(table.device))
        bucket.pack()
        return bucket


def _mark_rows(gradient: Tensor) -> Tensor:
    """Zero for each row whose bits all are. On bytes this runs at the speed of memory, and no NaN can hide."""
    return gradient.detach().contiguous().view(torch.uint8).amax(1)


def _read(data: Tensor, dtype: torch.dtype) -> Tensor:
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype)
