"""The sums for a GPU, where each pass over a tile goes through memory, and the host may not look at any value."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_ddpx.contrastive.precision import Precision, nothing, softplus
from lightning_ddpx.contrastive.tiles import Ids, Tile, backpropagate, tiles

# A tile's gradient is scaled to at most twice this, whatever the loss scale. float16 reaches from 2**-24 to 2**16.
_PEAK = 2.0**14


class LogSumExp(torch.autograd.Function):
    """Every exponential has a shift of its own, so no temperature can make a sum overflow or vanish."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        columns: Tensor,
        ids: Ids | None,
        precision: Precision,
        with_columns: bool,
        ceilings: Tensor | None,  # only without columns
    ) -> tuple[Tensor, Tensor]:
        dtype, rows, columns = rows.dtype, precision.operand(rows), precision.operand(columns)
        by_row = _by_row(rows, columns, ids, dtype, ceilings)
        # CUDA's softmax down the columns keeps few cores busy, so the transposed tiles get a product of their own.
        by_column = _by_row(columns, rows, ids and ids.transposed(), dtype) if with_columns else by_row.new_empty(0)
        ctx.ids, ctx.precision, ctx.with_columns = ids, precision, with_columns
        ctx.save_for_backward(rows, columns, by_row, by_column, ceilings)
        return by_row, by_column

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_row: Tensor, to_column: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, by_row, by_column, ceilings = ctx.saved_tensors
        lowest, highest = F.pad(torch.cat([to_row, to_column]), (0, 1)).aminmax()
        size = (lowest + highest).masked_fill((lowest < 0) & (highest > 0), math.nan)  # the largest, with its sign
        divisor = size.masked_fill(size == 0, 1)
        row_logs = (to_row / divisor * _PEAK).log() - by_row
        column_logs = (to_column / divisor * _PEAK).log() - by_column
        width = rows.shape[1]
        if not ctx.with_columns and ceilings is None:
            rows, columns = _with_offsets(rows, columns, row_logs, ctx.precision)

        def gradient_of(tile: Tile) -> Tensor:
            if ctx.with_columns:  # u exp(x - by_row) + v exp(x - by_column), as one exponential
                tile.values.add_(torch.logaddexp(row_logs[tile.rows, None], column_logs[tile.columns]))
            elif ceilings is not None:  # the same entries must be left out, so the product is as it was in forward
                is_above = tile.values > ceilings[tile.rows, None]
                tile.values.add_(row_logs[tile.rows, None]).masked_fill_(is_above, -math.inf)
            return tile.fill_excluded(0, torch.exp(tile.values, out=_room_for(tile, rows.dtype)))

        to_rows, to_columns = backpropagate(rows, columns, ctx.ids, gradient_of)
        return to_rows[:, :width] * (size / _PEAK), to_columns[:, :width] * (size / _PEAK), None, None, None, None


class SoftplusSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, columns: Tensor, ids: Ids, bias: Tensor, precision: Precision) -> Tensor:
        by_row = rows.new_zeros(len(rows))
        ctx.ids, ctx.width = ids, rows.shape[1]
        rows, columns = precision.operand(rows), precision.operand(columns)
        rows, columns = _with_offsets(rows, columns, bias.expand(len(rows)), precision)
        for tile in tiles(rows, columns, ids):
            by_row[tile.rows].add_(softplus(tile.fill_excluded(-math.inf)).sum(1))
        ctx.save_for_backward(rows, columns, by_row)
        return by_row.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_sum: Tensor) -> tuple[Tensor, Tensor, None, Tensor, None]:
        rows, columns, by_row = ctx.saved_tensors
        # No sigmoid exceeds its softplus, and so its row's sum.
        factor = _PEAK / F.pad(by_row, (0, 1)).max().clamp(1e-30, 1)

        def gradient_of(tile: Tile) -> Tensor:
            return tile.fill_excluded(0, torch.mul(tile.values.sigmoid_(), factor, out=_room_for(tile, rows.dtype)))

        to_rows, to_columns = backpropagate(rows, columns, ctx.ids, gradient_of)
        size, width = to_sum / factor, ctx.width
        return to_rows[:, :width] * size, to_columns[:, :width] * size, None, to_rows[:, width].sum() * size, None


def _by_row(
    rows: Tensor, columns: Tensor, ids: Ids | None, dtype: torch.dtype, ceilings: Tensor | None = None
) -> Tensor:
    sums = rows.new_full((len(rows),), nothing(dtype), dtype=dtype)
    for tile in tiles(rows, columns, ids):
        values = tile.fill_excluded(nothing(dtype))
        if ceilings is None:
            part = _log_sum_exp(values)
        else:
            part = values.masked_fill_(values > ceilings[tile.rows, None], nothing(dtype)).logsumexp(1)
        torch.logaddexp(sums[tile.rows], part, out=sums[tile.rows])
    return sums


def _log_sum_exp(values: Tensor) -> Tensor:
    # torch's logsumexp takes four passes and log_softmax one, and any negative's entry gives the sum back.
    # Ids are sorted, so if a row has a negative here, its first or its last entry is one.
    logs, first, last = values.log_softmax(1), values[:, 0], values[:, -1]
    return torch.where(first > last, first - logs[:, 0], last - logs[:, -1])


def _with_offsets(rows: Tensor, columns: Tensor, offsets: Tensor, precision: Precision) -> tuple[Tensor, Tensor]:
    """Wider operands, whose product has each row's offset added at no pass. The first new column has its gradient."""
    limit = min(torch.finfo(rows.dtype).max, 1e30)
    offsets = offsets.clamp(-limit, limit)
    coarse = precision.operand(offsets)
    parts = torch.stack([coarse, precision.operand(offsets - coarse)], dim=1)
    parts = F.pad(parts, (0, -(rows.shape[1] + 2) % 8))  # tensor cores want a multiple of 8
    return torch.cat([rows, parts], dim=1), torch.cat([columns, columns.new_ones(len(columns), parts.shape[1])], dim=1)


def _room_for(tile: Tile, dtype: torch.dtype) -> Tensor:
    """Where the last pass over a tile writes, so that narrowing it takes no pass of its own."""
    return tile.values if tile.values.dtype == dtype else torch.empty_like(tile.values, dtype=dtype)
