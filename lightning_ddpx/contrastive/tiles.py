"""Walks the matrix `rows @ columns.T` one tile at a time, so that it is never held."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# On a CPU a tile stays in a core's cache between the passes over it. A GPU needs large ones to be kept busy.
CPU_TILE = (256, 512)
GPU_TILE = (4096, 8192)


class Tile(NamedTuple):
    rows: slice
    columns: slice
    values: Tensor  # scratch memory: change it freely, but do not keep it
    excluded: Tensor | None  # where row and column have the same id

    def fill_excluded(self, value: float) -> Tensor:
        return self.values if self.excluded is None else self.values.masked_fill_(self.excluded, value)


class Ids(NamedTuple):
    """A row and a column with the same id are not negatives. With sorted ids, few tiles need a mask."""

    rows: Tensor
    columns: Tensor


def tiles(rows: Tensor, columns: Tensor, ids: Ids | None) -> Iterator[Tile]:
    height, width = CPU_TILE if rows.is_cpu else GPU_TILE
    scratch = rows.new_empty(min(height, len(rows)) * min(width, len(columns)))
    scratch_of = functools.cache(lambda height, width: scratch[: height * width].view(height, width))
    blocks = [(part, block.T, own, span) for part, block, own, span in _blocks(columns, ids and ids.columns, width)]
    for row_slice, row_block, row_ids, row_range in _blocks(rows, ids and ids.rows, height):
        for column_slice, column_block, column_ids, column_range in blocks:
            values = torch.mm(row_block, column_block, out=scratch_of(row_block.shape[0], column_block.shape[1]))
            excluded = None
            if (
                row_ids is not None
                and column_ids is not None
                and row_range[0] <= column_range[1]
                and column_range[0] <= row_range[1]
            ):
                excluded = row_ids[:, None] == column_ids
            yield Tile(row_slice, column_slice, values, excluded)


def backpropagate(
    rows: Tensor, columns: Tensor, ids: Ids | None, gradient_of: Callable[[Tile], Tensor]
) -> tuple[Tensor, Tensor]:
    """The gradients of `rows` and `columns`, given that of each tile, which is computed again."""
    to_rows, to_columns = rows.new_zeros(rows.shape), columns.new_zeros(columns.shape)
    with torch.autocast(rows.device.type, enabled=False):
        for tile in tiles(rows, columns, ids):
            gradient = gradient_of(tile)
            to_rows[tile.rows].addmm_(gradient, columns[tile.columns])
            to_columns[tile.columns].addmm_(gradient.T, rows[tile.rows])
    return to_rows, to_columns


def _blocks(matrix: Tensor, ids: Tensor | None, size: int) -> list[tuple[slice, Tensor, Tensor | None, list[int]]]:
    blocks = []
    for start in range(0, len(matrix), size):
        part = slice(start, start + size)
        block_ids = None if ids is None else ids[part]
        # Reading the range would make the host wait for a GPU, so there every tile is masked.
        span = [int(end) for end in block_ids.aminmax()] if block_ids is not None and matrix.is_cpu else [0, 0]
        blocks.append((part, matrix[part], block_ids, span))
    return blocks
