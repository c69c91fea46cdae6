"""Tells when any code, in any thread, reaches for certain parameters. No communication happens here.

There are three ways to a parameter, and each has a wire. Through its module or its optimizer, it may then go anywhere,
such as to an extension. Through a reference that was taken earlier, only torch's operations and methods tell of it.
"""

import weakref
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddpx import _torch

Trip = Callable[[int], None]  # gets the id of a parameter, and returns only once its wire has been cut

_TRIPS: dict[int, Trip] = {}  # by the id of the parameter
_GRADIENT = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]
_SEARCH_DEPTH, _SEARCH_WIDTH = 4, 100_000  # a hook's owner may hold a whole dataset
# Through the Trainer all could be found.
_SEARCH_ENDS_AT = "builtins", "torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_ddpx"


def can_be_wired(parameter: Tensor) -> bool:
    """Not if its memory can be read in another way: through a view, by a scripted module or from another process."""
    if type(parameter) is not nn.Parameter or (parameter.is_cpu and parameter.is_shared()):
        return False
    has_aliases = _torch.count_aliases(parameter) > _torch.count_aliases(parameter.new_empty(1))
    return not has_aliases and _torch.count_holders(parameter) <= 2  # Python, and its node in autograd


def kept_by(owners: Sequence[object]) -> set[int]:
    """The ids of the parameters that these keep in attributes, containers or helpers, past the tables of modules."""
    seen = {id(_torch.own_parameters(owner)) for owner in owners if isinstance(owner, nn.Module)}
    level, kept = [vars(owner) for owner in owners], set()
    for _ in range(_SEARCH_DEPTH):
        fresh = {id(part): part for one in level for part in _parts_of(one) if id(part) not in seen}
        seen.update(fresh)
        kept |= {key for key, part in fresh.items() if isinstance(part, nn.Parameter)}
        level = list(fresh.values())
    return kept


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return islice(chain.from_iterable(list(value.items())), _SEARCH_WIDTH)
    if isinstance(value, list | tuple | set):
        return islice(value, _SEARCH_WIDTH)
    if isinstance(value, weakref.ref):
        return [value()]
    home = type(value).__module__.partition(".")[0]
    is_helper = home not in _SEARCH_ENDS_AT and not isinstance(value, nn.Module | type)
    return list(vars(value).values()) if is_helper and type(value).__dictoffset__ else ()


class Tripwires:
    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], parameters: Sequence[Tensor], trip: Trip
    ) -> None:
        self._parameters = parameters
        for parameter in parameters:
            _TRIPS[id(parameter)], parameter.__class__ = trip, _WiredParameter
        self._tables: list[tuple[nn.Module, _WiredTable]] = []
        for module in model.modules():
            table = _torch.own_parameters(module)
            if type(table) is dict and not _TRIPS.keys().isdisjoint(map(id, table.values())):
                self._tables.append((module, _WiredTable(table)))
                _torch.set_own_parameters(*self._tables[-1])
        self._groups = [(group, group["params"]) for optimizer in optimizers for group in optimizer.param_groups]
        for group, members in self._groups:
            group["params"] = _WiredList(members)

    @staticmethod
    def cut(parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if type(parameter) is _WiredParameter:
                parameter.__class__ = nn.Parameter  # type: ignore[assignment]
            _TRIPS.pop(id(parameter), None)

    def remove(self) -> None:
        self.cut(self._parameters)
        for module, table in self._tables:
            if _torch.own_parameters(module) is table:
                _torch.set_own_parameters(module, table.data)
        for group, members in self._groups:
            if type(wired := group["params"]) is _WiredList:
                members[:] = list.copy(wired)
                group["params"] = members


class _WiredParameter(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _GRADIENT:
            with _torch.without_subclass_overrides():
                return function(*args)
        wired = [leaf for leaf in _torch.tree_leaves((args, kwargs)) if type(leaf) is cls]
        for key in list(map(id, wired)) or list(_TRIPS):  # with none in sight, it is in a container of another kind
            _trip(key)
        return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """torch's would make a copy of this class."""
        _trip(id(self))
        return nn.Parameter.__deepcopy__(self, memo)


class _WiredTable(UserDict[str, Any]):
    """Stands in front of a module's table of parameters, and writes through to it."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.data = table

    def __getitem__(self, name: str) -> Any:
        _trip(id(self.data[name]))
        return self.data[name]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)

    def copy(self) -> Any:
        return dict(self)


class _WiredList(list):
    """Stands for the parameters of an optimizer's group."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.copy())

    def __getitem__(self, index: Any) -> Any:
        return self.copy()[index]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.copy(),)

    def copy(self) -> list[Any]:
        members = super().copy()
        for member in members:
            _trip(id(member))
        return members


def _trip(key: int) -> None:
    if (trip := _TRIPS.get(key)) is not None:
        trip(key)
