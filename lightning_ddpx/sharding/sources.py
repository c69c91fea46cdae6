"""Where a table's first values come from. A source is cheap to hold, and reads only the rows that are asked for."""

import math
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ddpx.sharding.partition import Partition

Reader = Callable[[Tensor], Tensor]  # from ascending ids to their rows
PIECE_NUMEL = 1 << 21
_DRAW_NUMEL = 1 << 16


@dataclass(frozen=True)
class Source:
    shape: tuple[int, ...]
    dtype: torch.dtype

    def reader(self) -> Reader:
        raise NotImplementedError

    def read(self, partition: Partition, rank: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """One rank's rows, piece by piece, so that they are never in memory twice."""
        rows = torch.empty((partition.counts[rank], *self.shape[1:]), dtype=dtype, device=device)
        read, step = self.reader(), rows_in(PIECE_NUMEL, self.shape)
        for start in range(0, len(rows), step):
            rows[start : start + step] = read(partition.rows_of(rank, start, start + step))
        return rows


@dataclass(frozen=True)
class InMemory(Source):
    tensor: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "InMemory":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach())

    def reader(self) -> Reader:
        return lambda ids: self.tensor[ids]


@dataclass(frozen=True)
class Random(Source):
    """Standard normal, or zeros for integers. Each block of rows has its own seed, so any rank can draw any row."""

    seed: int
    zero_row: int | None = None

    def reader(self) -> Reader:
        return self._draw

    def _draw(self, ids: Tensor) -> Tensor:
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return torch.zeros((len(ids), *self.shape[1:]), dtype=self.dtype, device="cpu")
        step, generator, parts = rows_in(_DRAW_NUMEL, self.shape), torch.Generator(), []
        blocks, counts = (ids // step).unique_consecutive(return_counts=True)
        for block, wanted in zip(blocks.tolist(), ids.split(counts.tolist()), strict=True):
            generator.manual_seed(self.seed + block)
            drawn = torch.randn((step, *self.shape[1:]), dtype=self.dtype, generator=generator, device="cpu")
            parts.append(drawn[wanted % step])
        rows = torch.cat(parts)
        if self.zero_row is not None:
            rows[ids == self.zero_row] = 0
        return rows


@dataclass(frozen=True)
class Files(Source):
    paths: tuple[Path, ...]

    def reader(self) -> Reader:
        parts = _open_all(self.paths, self.shape, self.dtype)

        def read(ids: Tensor) -> Tensor:
            rows, start = [], 0
            for shape, _, read_part in parts:
                rows.append(read_part(ids[(ids >= start) & (ids < start + shape[0])] - start))
                start += shape[0]
            return torch.cat(rows)

        return read


def rows_in(numel: int, shape: Sequence[int]) -> int:
    return max(numel // max(math.prod(shape[1:]), 1), 1)


def open_source(src: Any, shape: Sequence[int] | None, dtype: torch.dtype | None) -> Source:
    """Checks `src` against `shape` and `dtype`, and reads no rows."""
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype must be a torch.dtype, not {dtype!r}.")
    size = None if shape is None else _check_shape(shape, "shape is")
    if src is None:
        if size is None:
            raise ValueError("A table needs src or shape.")
        return Random(size, dtype or torch.get_default_dtype(), int(torch.randint(2**62, (), device="cpu")))
    if isinstance(src, Tensor):
        _check_matches("The tensor", _check_shape(src.shape, "The tensor has shape"), src.dtype, size, dtype)
        return InMemory.of(src)
    names = src if isinstance(src, list | tuple) else [src]
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise TypeError(f"src must be a tensor, a path or a list of paths, not {src!r:.80}.")
    paths = tuple(Path(name).absolute() for name in names)
    parts = _open_all(paths, size, dtype)
    return Files((sum(shape[0] for shape, _, _ in parts), *parts[0][0][1:]), parts[0][1], paths)


def with_seed_of(source: Source, seed: int | None) -> Source:
    return replace(source, seed=seed) if isinstance(source, Random) and seed is not None else source


_Part = tuple[tuple[int, ...], torch.dtype, Reader]


def _open_all(paths: Sequence[Path], shape: tuple[int, ...] | None, dtype: torch.dtype | None) -> list[_Part]:
    parts = [_open(path, shape, dtype) for path in paths]
    row, dtype = (shape or parts[0][0])[1:], dtype or parts[0][1]
    for path, (found, found_dtype, _) in zip(paths, parts, strict=True):
        _check_matches(str(path), _check_shape(found, f"{path} has shape"), found_dtype, (found[0], *row), dtype)
    if shape is not None and (rows := sum(found[0] for found, _, _ in parts)) != shape[0]:
        names = ", ".join(map(str, paths))
        raise ValueError(f"A table of shape {shape} needs {shape[0]} rows, but there are {rows} in {names}.")
    return parts


def _open(path: Path, shape: tuple[int, ...] | None, dtype: torch.dtype | None) -> _Part:
    nbytes = path.stat().st_size
    if path.suffix.lower() not in (".pt", ".pth", ".npy"):
        return _open_raw(path, nbytes, shape, dtype)
    try:
        if path.suffix.lower() == ".npy":
            array = np.load(path, mmap_mode="r", allow_pickle=False)
            return array.shape, _from_numpy(np.empty(0, array.dtype)).dtype, lambda ids: _from_numpy(array[ids.numpy()])
        tensor = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except OSError as error:
        if isinstance(error, PermissionError | IsADirectoryError):
            raise
        raise _unreadable(path, nbytes) from error
    except Exception as error:  # each loader has many kinds
        raise _unreadable(path, nbytes) from error
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{path} holds a {type(tensor).__name__}, but must hold one tensor.")
    return tuple(tensor.shape), tensor.dtype, lambda ids: tensor.detach()[ids]


def _open_raw(path: Path, nbytes: int, shape: tuple[int, ...] | None, dtype: torch.dtype | None) -> _Part:
    if shape is None or dtype is None:
        raise ValueError(f"{path} is neither .pt nor .npy, and a raw binary file needs shape and dtype.")
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if nbytes % row_bytes:
        raise ValueError(f"{path} has {nbytes} bytes, which is no whole number of rows of {row_bytes} bytes.")
    data = np.memmap(path, np.uint8, "r") if nbytes else np.empty(0, np.uint8)

    def read(ids: Tensor) -> Tensor:
        rows = torch.empty((len(ids), *shape[1:]), dtype=dtype, device="cpu")
        if len(ids):
            rows.view(-1).view(torch.uint8).numpy()[:] = data.reshape(-1, row_bytes)[ids.numpy()].reshape(-1)
        return rows

    return (nbytes // row_bytes, *shape[1:]), dtype, read


def _unreadable(path: Path, nbytes: int) -> ValueError:
    return ValueError(
        f"{path} ({nbytes} bytes) cannot be mapped as a plain array. It may be truncated, or hold pickled objects."
    )


def _from_numpy(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))


def _check_shape(shape: Sequence[int], what: str) -> tuple[int, ...]:
    size = tuple(map(operator.index, shape))
    if len(size) not in (1, 2) or size[0] < 0 or min(size[1:], default=1) < 1:
        raise ValueError(f"{what} {size}, but a table has one or two dimensions, and rows that are not empty.")
    return size


def _check_matches(
    what: str, shape: tuple[int, ...], dtype: torch.dtype, wanted_shape: Any, wanted_dtype: torch.dtype | None
) -> None:
    if wanted_shape not in (None, shape):
        raise ValueError(f"{what} has shape {shape}, but {wanted_shape} is needed.")
    if wanted_dtype not in (None, dtype):
        raise ValueError(f"{what} holds {dtype}, but {wanted_dtype} is needed.")
