"""Keeps what `save_hyperparameters` records, such as a loss or Hydra's lists, from making a checkpoint unloadable.

`torch.load(weights_only=True)` refuses a whole file for one such object. So each is pickled on its own, into bytes, and
those are opened only to make a module, and for known classes.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import importlib
import io
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

KEY, VERSION = "ddpx_hyper_parameters", 1
_STAMP = "ddpx_pickle_version"

# What may be opened without trust: anything in these modules, these kinds of class in these packages, and these others.
_KNOWN_MODULES = (
    "lightning_ddpx.meds.schedule",
    "torch.nn.functional",
    "omegaconf.base",
    "omegaconf.nodes",
    "omegaconf.listconfig",
    "omegaconf.dictconfig",
)
_KNOWN_KINDS = (nn.Module, Optimizer, LRScheduler, enum.Enum)
_KNOWN_PACKAGES = ("torch.nn.", "torch.optim.", "lightning_ddpx.")
_KNOWN_OTHERS = (
    *(functools.partial, collections.defaultdict, argparse.Namespace, type(pathlib.Path()), nn.functional.gelu),
    *(Any, list, dict, tuple, int, float, str, bool),  # OmegaConf notes the types of its keys and values
)
_TENSORS: ContextVar[list[Tensor]] = ContextVar("tensors")


def pack(checkpoint: dict[str, Any], module: Any) -> None:
    """`hyper_parameters` keeps every name, with Hydra's containers as lists and dicts, and other objects packed."""
    groups = [group for state in checkpoint.get("optimizer_states", ()) for group in state.get("param_groups", ())]
    for settings in (*groups, *checkpoint.get("lr_schedulers", ()), checkpoint.get("datamodule_hyper_parameters")):
        if type(settings) is dict:
            settings.update(_without_hydras(settings, "ListConfig"))

    given = checkpoint.get(module.CHECKPOINT_HYPER_PARAMS_KEY)
    if not given:
        return
    is_whole = checkpoint.pop(module.CHECKPOINT_HYPER_PARAMS_TYPE, None) is not None  # one config holds them all
    plain, objects = {}, {}
    for name, value in ({None: given} if is_whole else given).items():
        packed = _pickle(value)
        if _globals_in(packed):
            objects[name] = packed
            converted = _without_hydras(value, "ListConfig", "DictConfig")
            if converted is value or _globals_in(_pickle(converted)):
                converted = {} if is_whole else packed
            value = converted
        plain[name] = value
    checkpoint[module.CHECKPOINT_HYPER_PARAMS_KEY] = plain[None] if is_whole else plain
    if objects:
        checkpoint.setdefault(KEY, {}).update(objects)


def packing_after(hook: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(hook)
    def on_save_checkpoint(self: Any, checkpoint: dict[str, Any]) -> None:
        hook(self, checkpoint)
        pack(checkpoint, self)

    return on_save_checkpoint


def opened(kind: type, **arguments: Any) -> list[Any]:
    """Their values, for `kind(**checkpoint["hyper_parameters"])`."""
    return [
        _unpickle(name, value, kind, True) if type(value) is dict and _STAMP in value else value
        for name, value in arguments.items()
    ]


def unpack(
    checkpoint: Mapping[str, Any], kind: Any, given: dict[str, Any], weights_only: bool | None
) -> dict[str, Any]:
    """The keyword arguments for `kind`, beyond the plain ones. What the user has `given` is not opened."""
    objects = checkpoint.get(KEY, {})
    if None not in objects:
        return {name: _unpickle(name, one, kind, weights_only) for name, one in objects.items() if name not in given}
    argument = checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_NAME)  # the one that took the config, if any did
    if argument in given:
        return {}
    config = _unpickle(argument or "config", objects[None], kind, weights_only)
    config.update(given)  # as Lightning does
    return dict(config) if argument is None else {argument: config}


def _without_hydras(value: Any, *kinds: str) -> Any:
    if type(value).__module__.startswith("omegaconf.") and type(value).__name__ in kinds:
        with contextlib.suppress(Exception):  # a missing value, or an interpolation that cannot be resolved here
            value = dict(value) if isinstance(value, Mapping) else list(value)
    if type(value) is dict:
        return {name: _without_hydras(item, *kinds) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_hydras(item, *kinds) for item in value)
    return value


def _pickle(value: Any) -> dict[str, Any]:
    """Tensors stay outside the bytes, so that the file holds an encoder's weights only once."""
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, functools.partial) and type(part).__module__.startswith("hydra."):
                return functools.partial, (part.func,), (part.func, part.args, part.keywords, None)  # not its own class
            if type(part) not in (Tensor, nn.Parameter):
                return NotImplemented
            tensors.append(part)
            return tensor_at, (len(tensors) - 1,)

    pickling = types.SimpleNamespace(Pickler=Pickler, __name__=pickle.__name__)
    torch.save(value, file := io.BytesIO(), pickle_module=pickling)
    return {_STAMP: VERSION, "bytes": file.getvalue(), "tensors": tensors}


def tensor_at(number: int) -> Tensor:
    """Checkpoints hold this function's name."""
    return _TENSORS.get()[number]


def _globals_in(packed: dict[str, Any]) -> list[str]:
    """Those that `weights_only` refuses."""
    try:
        with torch.serialization.safe_globals([tensor_at]):
            return torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(packed["bytes"]))
    except pickle.UnpicklingError:  # it knows only some of pickle's instructions
        return ["objects"]


def _unpickle(name: str, packed: dict[str, Any], kind: type, weights_only: bool | None) -> Any:
    if packed[_STAMP] > VERSION:
        raise ValueError(f"The hyperparameter {name!r} was saved by a later lightning_ddpx. Upgrade it.")
    found = {} if weights_only is False else {path: _find_known(path, kind) for path in _globals_in(packed)}
    allowed = [(one, path) for path, one in found.items() if one is not None]
    token = _TENSORS.set(packed["tensors"])
    try:
        with torch.serialization.safe_globals([tensor_at, *allowed]):
            return torch.load(io.BytesIO(packed["bytes"]), weights_only=weights_only)
    except pickle.UnpicklingError as error:
        unknown = ", ".join(sorted(path for path, one in found.items() if one is None)) or "objects"
        raise pickle.UnpicklingError(
            f"The hyperparameter {name!r} holds {unknown}, which could run any code on loading. Pass {name}=... to "
            f"{kind.__name__}.load_from_checkpoint, or weights_only=False if you trust the file."
        ) from error
    finally:
        _TENSORS.reset(token)


def _find_known(path: str, kind: type) -> Any:
    """By where the object was defined, since the path may lead to whatever a module has imported."""
    module, _, name = path.rpartition(".")
    if module in _KNOWN_MODULES:
        importlib.import_module(module)
    found = getattr(sys.modules.get(module), name, None)
    home = getattr(found, "__module__", None)
    if home in _KNOWN_MODULES or any(found is other for other in _KNOWN_OTHERS):
        return found
    is_known_kind = isinstance(found, type) and (issubclass(found, _KNOWN_KINDS) or dataclasses.is_dataclass(found))
    users_package = f"{kind.__module__.partition('.')[0]}."
    return found if is_known_kind and f"{home}.".startswith((*_KNOWN_PACKAGES, users_package)) else None
