"""The sums for a CPU, where exponentials and denormal numbers cost time, and looking at a value costs none."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_ddpx.contrastive.precision import nothing, softplus
from lightning_ddpx.contrastive.tiles import Ids, Tile, backpropagate, tiles

# float32 reaches from exp(-87) to exp(88). Terms up to exp(_HEADROOM) leave room to add a billion of them. Terms below
# exp(_FLOOR) are raised to it: they are far below rounding, and denormal numbers would slow the products many times.
_HEADROOM, _FLOOR = 65.0, -80.0


class LogSumExp(torch.autograd.Function):
    """Rows and columns share each tile's exponential if one shift suits the whole matrix."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, columns: Tensor, ids: Ids | None, bound: float) -> tuple[Tensor, Tensor]:
        sums = _with_one_shift(rows, columns, ids, bound)
        ctx.ids, ctx.bound = ids, None if sums is None else bound
        by_row, by_column = sums or _with_own_shifts(rows, columns, ids)
        ctx.save_for_backward(rows, columns, by_row, by_column)
        return by_row, by_column

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_row: Tensor, to_column: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, columns, by_row, by_column = ctx.saved_tensors
        if not (len(rows) and len(columns)):
            return torch.zeros_like(rows), torch.zeros_like(columns), None, None
        # The incoming gradient is taken out and put back, so that a loss scale cannot push the weights out of range.
        size = torch.maximum(to_row.abs().max(), to_column.abs().max()).clamp(min=torch.finfo(rows.dtype).tiny)
        to_row, to_column = to_row / size, to_column / size

        if (bound := ctx.bound) is None:

            def gradient_of(tile: Tile) -> Tensor:
                along_rows = _softmax(tile.values - by_row[tile.rows, None]).mul_(to_row[tile.rows, None])
                _softmax(tile.values.sub_(by_column[tile.columns])).mul_(to_column[tile.columns]).add_(along_rows)
                return _without_denormals(tile.fill_excluded(0))
        else:
            shift = _shift(bound)
            row_weights, column_weights = to_row * (shift - by_row).exp(), to_column * (shift - by_column).exp()

            def gradient_of(tile: Tile) -> Tensor:
                gradient = _exp(tile, bound).mul_(row_weights[tile.rows, None] + column_weights[tile.columns])
                return gradient if bound < 25 else _without_denormals(gradient)

        to_rows, to_columns = backpropagate(rows, columns, ctx.ids, gradient_of)
        return to_rows.mul_(size), to_columns.mul_(size), None, None


class SoftplusSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, columns: Tensor, ids: Ids, bias: Tensor) -> Tensor:
        ctx.ids = ids
        ctx.save_for_backward(rows, columns, bias)
        by_row = rows.new_zeros(len(rows))
        for tile in tiles(rows, columns, ids):
            tile.values.add_(bias).clamp_(min=_FLOOR)
            by_row[tile.rows] += softplus(tile.fill_excluded(-math.inf)).sum(1)
        return by_row.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_sum: Tensor) -> tuple[Tensor, Tensor, None, Tensor]:
        rows, columns, bias = ctx.saved_tensors
        to_bias = rows.new_zeros(len(rows))

        def gradient_of(tile: Tile) -> Tensor:
            tile.values.add_(bias).clamp_(min=_FLOOR * 0.75).sigmoid_()
            to_bias[tile.rows] += tile.fill_excluded(0).sum(1)
            return tile.values

        to_rows, to_columns = backpropagate(rows, columns, ctx.ids, gradient_of)
        return to_rows.mul_(to_sum), to_columns.mul_(to_sum), None, to_bias.sum() * to_sum


def _with_one_shift(rows: Tensor, columns: Tensor, ids: Ids | None, bound: float) -> tuple[Tensor, Tensor] | None:
    """None if some sum came out too small to be trusted."""
    if not bound < 4 * _HEADROOM:  # also if it is NaN
        return None
    by_row, by_column = rows.new_zeros(len(rows)), rows.new_zeros(len(columns))
    for tile in tiles(rows, columns, ids):
        terms = _exp(tile, bound)
        by_row[tile.rows] += terms.sum(1)
        by_column[tile.columns] += terms.sum(0)
    least = math.exp(_floor(rows.dtype)) * max(len(rows), len(columns), 1) / torch.finfo(rows.dtype).eps
    if (by_row < least).any() or (by_column < least).any():
        return None
    return by_row.log_().add_(_shift(bound)), by_column.log_().add_(_shift(bound))


def _with_own_shifts(rows: Tensor, columns: Tensor, ids: Ids | None) -> tuple[Tensor, Tensor]:
    by_row, by_column = (rows.new_full((len(side),), nothing(rows.dtype)) for side in (rows, columns))
    for tile in tiles(rows, columns, ids):
        values = tile.fill_excluded(nothing(rows.dtype))
        for sums, dim in ((by_row[tile.rows], 1), (by_column[tile.columns], 0)):
            largest = values.amax(dim, keepdim=True)
            part = _softmax(values - largest).sum(dim).log_().add_(largest.squeeze(dim))
            torch.logaddexp(sums, part, out=sums)
    return by_row, by_column


def _shift(bound: float) -> float:
    return max(bound - _HEADROOM, 0.0)


def _floor(dtype: torch.dtype) -> float:
    return _FLOOR if dtype == torch.float32 else 8 * _FLOOR


def _exp(tile: Tile, bound: float) -> Tensor:
    if shift := _shift(bound):
        tile.values.sub_(shift).clamp_(min=_floor(tile.values.dtype))
    tile.values.exp_()
    return tile.fill_excluded(0)


def _softmax(shifted: Tensor) -> Tensor:
    # Only excluded entries can lie above the sum.
    return shifted.clamp_(_floor(shifted.dtype), 0).exp_()


def _without_denormals(gradient: Tensor) -> Tensor:
    return F.hardshrink(gradient, 1e-30)
