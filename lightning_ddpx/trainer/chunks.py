"""Encodes a batch in chunks, with the whole batch's gradient at the activation memory of one chunk."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sync.batchnorm import keeping_statistics

Views = tuple[Tensor, Tensor]
_CALL = "counting micro-batches"
_TEACH = "Override split_batch(batch, size) to say how to split it."


def split_rows(batch: Any, size: int) -> list[Any]:
    """Cut every tensor, and every list of strings or numbers, along its first dimension. Scalars go to each chunk."""
    lengths: dict[str, int] = {}

    def measure(rows: Any, path: str) -> Any:
        lengths[path] = len(rows)
        return rows

    _map_rows(batch, measure, "batch")
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{path} has {length}" for path, length in lengths.items()) or "it holds no tensor"
        raise ValueError(f"micro_batch_size needs one number of rows throughout the batch, but {found}. {_TEACH}")
    starts = range(0, max(*lengths.values(), 1), size)
    return [_map_rows(batch, partial(_cut, slice(start, start + size)), "batch") for start in starts]


def encode_in_chunks(module: nn.Module, encode: Callable[[Any], Views], chunks: Sequence[Any]) -> Views:
    """Backward encodes each chunk again, with the same random numbers (Gao et al., arXiv:2101.06983)."""
    team = find_team()
    # checkpoint replays the random state of its tensor arguments' devices, and does not look into dataclasses.
    on_device = torch.empty(0, device=next((one.device for one in module.parameters()), "cpu"))

    def run(chunk: Any, is_padding: bool = False) -> Views:
        def forward(_: Tensor) -> Views:
            with _as_filler(team, is_padding), keeping_statistics(module) if is_padding else contextlib.nullcontext():
                return encode(chunk)

        if not torch.is_grad_enabled():
            return forward(on_device)
        return checkpoint(forward, on_device, use_reentrant=False, context_fn=partial(_contexts, module))

    rounds = team and team.monitor.rounds
    parts = [run(chunks[0])]
    count = len(chunks)
    if team is not None and team.monitor.rounds != rounds:  # the encoder communicates, so all must call it as often
        count = max(filter(None, team.exchange(_CALL, count)))
    parts += [run(chunk) for chunk in chunks[1:]]
    parts += [(a[:0], b[:0]) for a, b in (run(chunks[-1], True) for _ in range(count - len(chunks)))]
    return torch.cat([a for a, _ in parts]), torch.cat([b for _, b in parts])


def _contexts(module: nn.Module) -> tuple[Any, Any]:
    return contextlib.nullcontext(), _Replay(module)


class _Replay:
    """Encoding a chunk again must not move batch norm's running statistics again."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __enter__(self) -> None:
        self._keeper = keeping_statistics(self._module, synchronized_too=True)
        self._keeper.__enter__()

    def __exit__(self, *_: Any) -> None:
        self._keeper.__exit__(None, None, None)


@contextlib.contextmanager
def _as_filler(team: Team | None, condition: bool) -> Iterator[None]:
    if team is None or not condition:
        yield
        return
    before, team.is_filler = team.is_filler, True
    try:
        yield
    finally:
        team.is_filler = before


def _cut(part: slice, rows: Any, path: str) -> Any:
    return rows[part]


def _map_rows(data: Any, function: Callable[[Any, str], Any], path: str) -> Any:
    if data is None or isinstance(data, str | bytes | int | float):
        return data
    if hasattr(data, "ndim") and hasattr(data, "shape"):  # a tensor or an array
        return function(data, path) if data.ndim else data
    if isinstance(data, list | tuple):
        if not hasattr(data, "_fields") and all(isinstance(item, str | bytes | int | float) for item in data):
            return function(data, path)  # one for each row, as the default collate function leaves strings
        items = [_map_rows(item, function, f"{path}[{index}]") for index, item in enumerate(data)]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if isinstance(data, Mapping):
        result: Any = copy.copy(data) if hasattr(data, "update") else {}
        result.update({key: _map_rows(value, function, f"{path}[{key!r}]") for key, value in data.items()})
        return result
    if dataclasses.is_dataclass(data):
        result = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(
                result, field.name, _map_rows(getattr(data, field.name), function, f"{path}.{field.name}")
            )
        return result
    raise TypeError(f"micro_batch_size cannot split {path}, which is a {type(data).__name__}. {_TEACH}")


Team.stand_ins[_CALL] = lambda team, counts: None
