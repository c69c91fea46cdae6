"""A cross-entropy in one direction on a CPU, in three matrix products where tiles take four.

A strip holds some rows against all columns, so it has their whole softmax, and forward can take its gradient at once.
Prefixes of the width share those products: each adds its further columns to the product of the one before.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_ddpx.contrastive import tiles
from lightning_ddpx.contrastive.precision import nothing, softplus
from lightning_ddpx.contrastive.tiles import Ids, Tile


class CrossEntropySum(torch.autograd.Function):
    """The sum, over the prefixes and rows, of weight * log(1 + sum(exp(negative - positive))).

    Args:
        prefixes: The weight of each width, in rising order. The last width is that of the rows.
        ids: Of the first block. The others have only negatives.
        ceilings: [prefixes, rows]. Entries above them are left out.
        positives: [prefixes, rows].
        row_factors, column_factors: For each prefix but the last, what turns a product into an entry.
        blocks: The columns.
    """

    @staticmethod
    def forward(
        ctx: Any,
        prefixes: dict[int, float],
        ids: Ids,
        ceilings: Tensor | None,
        positives: Tensor,
        row_factors: Tensor,
        column_factors: Tensor,
        rows: Tensor,
        *blocks: Tensor,
    ) -> Tensor:
        needs_grad = ctx.needs_input_grad[3:]
        work = _Strips(prefixes, ceilings, positives, row_factors, column_factors, rows, blocks, needs_grad)
        if len(rows):
            for strip in tiles.strips(work.products, len(rows), ids):
                work.add_losses(strip)
                if any(needs_grad):
                    work.add_gradients(strip.rows)
        ctx.save_for_backward(*work.gradients())
        return work.losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_sum: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(None if one is None else one * to_sum for one in ctx.saved_tensors)


class _Strips:
    def __init__(
        self,
        prefixes: dict[int, float],
        ceilings: Tensor | None,
        positives: Tensor,
        row_factors: Tensor,
        column_factors: Tensor,
        rows: Tensor,
        blocks: Sequence[Tensor],
        needs_grad: Sequence[bool],
    ) -> None:
        self._weights, self._ceilings, self._positives = list(prefixes.values()), ceilings, positives
        self._row_factors, self._column_factors = row_factors, column_factors
        self._rows, self._blocks, self._wants_gradients = rows, blocks, any(needs_grad)
        self._segments = _between(list(prefixes))  # of the width
        self._places = _between(list(accumulate(map(len, blocks))))  # of the blocks in a strip

        # A strip as high as the rows are wide takes the memory of the columns.
        shape = min(len(rows), tiles.CPU_TILE[0], max(rows.shape[1], 64)), self._places[-1].stop
        self.products = rows.new_empty(shape)
        self._scratch = rows.new_empty(shape if len(prefixes) > 1 else 0)
        self._to_products = rows.new_empty(len(prefixes), *shape)  # for each prefix, before the rows' pulls

        self.losses = torch.zeros_like(positives)
        self._to_positives = torch.zeros_like(positives)
        self._to_row_logs, self._to_column_logs = torch.zeros_like(row_factors), torch.zeros_like(column_factors)
        self._to_rows, *self._to_blocks = (
            torch.zeros_like(side) if is_needed else None
            for side, is_needed in zip((rows, *blocks), needs_grad[3:], strict=True)
        )

    def add_losses(self, strip: Tile) -> None:
        part, products = strip.rows, strip.values
        for prefix, segment in enumerate(self._segments):
            for block, place in zip(self._blocks, self._places, strict=True):
                products[:, place].addmm_(self._rows[part, segment], block[:, segment].T, beta=min(prefix, 1))
            if prefix == len(self._row_factors):
                self._take_softmax(prefix, strip, products)
                continue

            row_factors, column_factors = self._row_factors[prefix, part, None], self._column_factors[prefix]
            scratch = self._scratch[: len(products)]
            entries = torch.mul(products, column_factors, out=scratch).mul_(row_factors)
            softmax = self._take_softmax(prefix, strip, entries)
            if self._wants_gradients:
                softmax.mul_(-self._to_positives[prefix, part, None] * row_factors).mul_(column_factors)
                to_logs = torch.mul(softmax, products, out=scratch)
                self._to_row_logs[prefix, part] = to_logs.sum(1)
                self._to_column_logs[prefix] += to_logs.sum(0)

    def add_gradients(self, part: slice) -> None:
        *shorter, to_products = self._to_products[:, : part.stop - part.start]
        to_products.mul_(-self._to_positives[-1, part, None])
        for segment in reversed(self._segments):  # a segment is part of its own prefix and of all longer ones
            for block, to_block, place in zip(self._blocks, self._to_blocks, self._places, strict=True):
                if self._to_rows is not None:
                    self._to_rows[part, segment].addmm_(to_products[:, place], block[:, segment])
                if to_block is not None:
                    to_block[:, segment].addmm_(to_products[:, place].T, self._rows[part, segment])
            if shorter:
                to_products.add_(shorter.pop())

    def gradients(self) -> list[Tensor | None]:
        to_factors = self._to_row_logs / self._row_factors, self._to_column_logs / self._column_factors
        return [self._to_positives, *to_factors, self._to_rows, *self._to_blocks]

    def _take_softmax(self, prefix: int, strip: Tile, entries: Tensor) -> Tensor:
        """Over each row's negatives. It notes the rows' losses, and their gradients."""
        part, weight, dtype = strip.rows, self._weights[prefix], entries.dtype
        strip.fill_excluded(nothing(dtype), entries[:, strip.columns])
        if self._ceilings is not None:
            entries.masked_fill_(entries > self._ceilings[prefix, part, None], nothing(dtype))
        softmax = torch.softmax(entries, 1, out=self._to_products[prefix, : len(entries)])
        lead = entries.amax(1) - softmax.amax(1).log() - self._positives[prefix, part]
        self.losses[prefix, part] = weight * softplus(lead)
        # Two numbers above this give no denormal product, which would take many times as long.
        least = 100 * math.sqrt(torch.finfo(dtype).tiny)
        self._to_positives[prefix, part] = -weight * F.threshold(lead.sigmoid(), least, 0)
        return F.threshold(softmax, least, 0, inplace=True)


def _between(ends: list[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *ends])]
