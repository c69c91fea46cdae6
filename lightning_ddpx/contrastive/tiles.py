"""Walks the matrix `rows @ columns.T` one tile at a time, so that it is never held."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# On a CPU a tile stays in a core's cache between the passes over it. A GPU needs large ones to be kept busy.
CPU_TILE = (256, 512)
GPU_TILE = (4096, 8192)


class Diagonal(NamedTuple):
    """Ids that the host knows: row i and column j have the same if (i + offset) // repeats == j // repeats."""

    offset: int  # a multiple of `repeats`
    repeats: int = 1

    def fill(self, tile: Tensor, top: int, left: int, value: float) -> None:
        step = self.repeats
        for i, j in itertools.product(range(step), repeat=2):
            tile[i::step, j::step].diagonal((top + i + self.offset) // step - (left + j) // step).fill_(value)

    def crosses(self, rows: slice, columns: slice) -> bool:
        first, last = ((row + self.offset) // self.repeats for row in (rows.start, rows.stop - 1))
        return first <= (columns.stop - 1) // self.repeats and columns.start // self.repeats <= last


class Ids(NamedTuple):
    """A row and a column with the same id are not negatives. Each side must be sorted."""

    rows: Tensor
    columns: Tensor
    diagonal: Diagonal | None = None  # with it, no tile needs a mask

    def transposed(self) -> "Ids":
        diagonal = self.diagonal and Diagonal(-self.diagonal.offset, self.diagonal.repeats)
        return Ids(self.columns, self.rows, diagonal)

    def repeated(self, times: int) -> "Ids":
        """For rows and columns that each become `times` neighbours."""
        rows, columns = (side[:, None].expand(-1, times).flatten() for side in (self.rows, self.columns))
        diagonal = self.diagonal and Diagonal(self.diagonal.offset * times, self.diagonal.repeats * times)
        return Ids(rows, columns, diagonal)


class Tile(NamedTuple):
    rows: slice
    columns: slice
    values: Tensor  # scratch memory: change it freely, but do not keep it
    excluded: Tensor | Diagonal | None  # where row and column have the same id

    def fill_excluded(self, value: float, target: Tensor | None = None) -> Tensor:
        """In `values`, or in a `target` of their shape."""
        target = self.values if target is None else target
        if isinstance(self.excluded, Diagonal):
            self.excluded.fill(target, self.rows.start, self.columns.start, value)
        elif self.excluded is not None:
            target.masked_fill_(self.excluded, value)
        return target


def tiles(rows: Tensor, columns: Tensor, ids: Ids | None) -> Iterator[Tile]:
    """float16 operands, which only CUDA takes, give float32 tiles."""
    height, width = CPU_TILE if rows.is_cpu else GPU_TILE
    scratch = rows.new_empty(min(height, len(rows)) * min(width, len(columns)), dtype=_result_type(rows))
    scratch_of = functools.cache(lambda height, width: scratch[: height * width].view(height, width))
    multiply = torch.mm if scratch.dtype == rows.dtype else functools.partial(torch.mm, out_dtype=scratch.dtype)
    row_parts, column_parts = _parts(len(rows), height), _parts(len(columns), width)
    excluded_in = _exclusions(ids, row_parts, column_parts)
    column_blocks = [columns[part].T for part in column_parts]
    for row_part in row_parts:
        row_block = rows[row_part]
        for column_part, column_block in zip(column_parts, column_blocks, strict=True):
            values = multiply(row_block, column_block, out=scratch_of(row_block.shape[0], column_block.shape[1]))
            yield Tile(row_part, column_part, values, excluded_in(row_part, column_part))


def strips(scratch: Tensor, rows: int, ids: Ids) -> Iterator[Tile]:
    """As many rows at a time as `scratch` has, for the caller to fill. Their `columns` are those that have ids."""
    row_parts, columns = _parts(rows, len(scratch)), slice(0, len(ids.columns))
    excluded_in = _exclusions(ids, row_parts, [columns])
    for part in row_parts:
        yield Tile(part, columns, scratch[: part.stop - part.start], excluded_in(part, columns))


def backpropagate(
    rows: Tensor, columns: Tensor, ids: Ids | None, gradient_of: Callable[[Tile], Tensor]
) -> tuple[Tensor, Tensor]:
    """The gradients of `rows` and `columns`, given that of each tile, which is computed again, in their dtype."""
    to_rows, to_columns = (side.new_zeros(side.shape, dtype=_result_type(side)) for side in (rows, columns))
    with torch.autocast(rows.device.type, enabled=False):
        for tile in tiles(rows, columns, ids):
            gradient = gradient_of(tile)
            _add_product(to_rows[tile.rows], gradient, columns[tile.columns], is_first=tile.columns.start == 0)
            _add_product(to_columns[tile.columns], gradient.T, rows[tile.rows], is_first=tile.rows.start == 0)
    return to_rows, to_columns


def _result_type(operand: Tensor) -> torch.dtype:
    return torch.float32 if operand.dtype == torch.float16 else operand.dtype


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif is_first:
        torch.mm(left, right, out_dtype=total.dtype, out=total)
    else:  # in torch 2.8, addmm cannot add a product of float16 to float32
        total.add_(torch.mm(left, right, out_dtype=total.dtype))


def _parts(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _exclusions(
    ids: Ids | None, row_parts: list[slice], column_parts: list[slice]
) -> Callable[[slice, slice], Tensor | Diagonal | None]:
    if ids is None:
        return lambda rows, columns: None
    if (diagonal := ids.diagonal) is not None:
        return lambda rows, columns: diagonal if diagonal.crosses(rows, columns) else None
    row_spans, column_spans = _spans(ids.rows, row_parts), _spans(ids.columns, column_parts)

    def mask(rows: slice, columns: slice) -> Tensor | None:
        (top, bottom), (left, right) = row_spans[rows.start], column_spans[columns.start]
        return ids.rows[rows, None] == ids.columns[columns] if top <= right and left <= bottom else None

    return mask


def _spans(ids: Tensor, parts: list[slice]) -> dict[int, list[int]]:
    # Reading the range would make the host wait for a GPU, so there every tile is masked.
    return {part.start: [int(end) for end in ids[part].aminmax()] if ids.is_cpu else [0, 0] for part in parts}
