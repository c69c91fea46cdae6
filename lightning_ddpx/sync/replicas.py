"""Checks that ranks hold the same model, and makes their values the same."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddpx.comm.collectives import copy_from
from lightning_ddpx.comm.reports import RankError, name_ranks
from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transport import as_bytes

_LOOK_FOR = "Look for code that changes this parameter, its gradient or the learning rate differently on each rank."


class Inventory:
    """A module's replicated parameters and buffers, with a test for change that is quick enough for every step."""

    def __init__(self, module: nn.Module) -> None:
        self._ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ())) | set(sharded_names(module))
        self.parameters = {name: value for name, value in module.named_parameters() if name not in self._ignored}
        modules = dict(module.named_modules())
        self._buffer_tables = [(f"{name}." if name else "", part._buffers) for name, part in modules.items()]
        tables = [table for part in modules.values() for table in (part._parameters, part._modules)]
        self._tables: list[Any] = [table for table in tables if isinstance(table, dict)]  # not TorchScript's
        self._members = self._list_members()
        self._kept_alive = list(modules.values())  # or a new module could get an old one's id
        if lazy := [name for name, value in self.parameters.items() if nn.parameter.is_lazy(value)]:
            raise RuntimeError(f"{lazy[0]} is not initialised yet. Run one batch through the model before training.")
        self._addresses, self.layouts = self._list_addresses(), self._list_layouts()

    def buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, table in self._buffer_tables
            if table
            for name, buffer in table.items()
            if buffer is not None and prefix + name not in self._ignored
        }

    def is_outdated(self) -> bool:
        """Whether a parameter was added or replaced, or changed its dtype, device or layout."""
        if self._list_members() != self._members:
            return True
        if (addresses := self._list_addresses()) == self._addresses:
            return False
        self._addresses = addresses
        return self._list_layouts() != self.layouts

    def _list_members(self) -> list[int]:
        return list(map(id, chain.from_iterable(map(dict.values, filter(None, self._tables)))))

    def _list_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.parameters.values()))

    def _list_layouts(self) -> list[tuple]:
        return [(value.dtype, value.device, value.shape, value.stride()) for value in self.parameters.values()]


def tables_in(module: nn.Module) -> dict[str, Any]:
    """The parts, such as `DistEmbedding`, whose state is split between the ranks and which sync it themselves."""
    return {
        name: part for name, part in module.named_modules(remove_duplicate=False) if hasattr(type(part), "shard_rows")
    }


def sharded_names(module: nn.Module) -> list[str]:
    tables = tables_in(module).items()
    return [
        name
        for prefix, table in tables
        for name, _ in chain(table.named_parameters(prefix), table.named_buffers(prefix))
    ]


def shard_tables(module: nn.Module) -> None:
    tables = tables_in(module)
    owners = {id(weight): name for name, table in tables.items() for weight in table.parameters()}
    sharded = set(sharded_names(module))
    for name, parameter in module.named_parameters(remove_duplicate=False) if owners else ():
        if id(parameter) in owners and name not in sharded:
            raise ValueError(
                f"{name} is tied to {owners[id(parameter)]}, but a rank holds only some of that table's rows."
            )
    for table in tables.values():
        table.shard_rows()


def check_same_tensors(team: Team, call: str, tensors: Mapping[str, Tensor], parameters: bool = False) -> None:
    """Raise on every rank, naming the first difference, unless all have the same names, shapes and dtypes."""
    facts: list[tuple] = [
        (name, tuple(tensor.shape), tensor.dtype, tensor.device.type, *(_layout(tensor) if parameters else ()))
        for name, tensor in tensors.items()
    ]
    if len(set(team.exchange(call, hashlib.blake2b(repr(facts).encode(), digest_size=8).digest()))) == 1:
        return
    first, *others = team.exchange(call, [_describe(*fact) for fact in facts])
    for rank, other in enumerate(others, start=1):
        for expected, found in zip_longest(first, other, fillvalue="nothing more"):
            if expected != found:
                raise RankError(
                    f"The ranks hold different models: rank 0 has {expected} where rank {rank} has {found}."
                )


def copy_tensors(team: Team, call: str, tensors: Mapping[str, Tensor], source: int = 0) -> None:
    check_same_tensors(team, call, tensors)
    copy_from(team, source, list(tensors.values()))


def check_identical(team: Team, parameters: Mapping[str, Tensor], advice: str = _LOOK_FOR) -> None:
    """Raise on every rank, naming the first parameter whose bits differ between ranks."""
    first, *others = team.exchange("the check of replicas", checksums(list(parameters.values())))
    for position, name in enumerate(parameters):
        if ranks := [rank for rank, other in enumerate(others, start=1) if other[position] != first[position]]:
            raise RankError(
                f"The replicas have drifted apart: {name} on {name_ranks(ranks)} differs from rank 0's. {advice}"
            )


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Sums of the bits read as integers: one pass, exact, and independent of the order of summation."""
    words = {2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
    sums = []
    for tensor in tensors:
        bits = as_bytes(tensor.detach().contiguous()).view(words.get(tensor.element_size(), torch.uint8))
        sums.append(bits.sum(dtype=bits.dtype if bits.element_size() >= 4 else torch.int64).long())
    return torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []


def _layout(parameter: Tensor) -> tuple[str, ...]:
    # Buckets hold gradients in memory order, so that order must agree.
    order = () if parameter.is_contiguous() else (f"strides {parameter.stride()}",)
    return order if parameter.requires_grad else (*order, "frozen")


def _describe(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: str, *notes: str) -> str:
    return f"{name} of shape {shape} ({', '.join([str(dtype), device, *notes])})"
