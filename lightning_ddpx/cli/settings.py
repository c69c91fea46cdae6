"""Turn config nodes into objects, and their faults into one-line messages."""

import typing
from collections.abc import Callable, Iterable, Mapping
from types import UnionType
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from lightning_ddpx.cli.exits import FAULTS

Section = TypeVar("Section")
_FILLED_IF_NULL = ("data.root", "model.scheduler.total_steps")


def build(key: str, node: Any, **objects: Any) -> Any:
    """Call the node's `_target_` with its settings and `objects`. Any other value stands for itself."""
    if not _has_target(node):
        return node
    # `objects` go around Hydra, which would copy them and instantiate the targets inside.
    target = bind(key, {name: value for name, value in node.items() if name not in objects})
    try:
        return target(**objects)
    except (KeyError, *FAULTS) as error:
        if node["_target_"].startswith(("lightning_ddpx.", "lightning.", "torch.")):
            raise ValueError(f"{key}: {error}") from error
        raise ValueError(f"{key}: {type(error).__name__}: {error} (HYDRA_FULL_ERROR=1 shows the traceback)") from error


def build_section(settings: dict[str, Any], key: str, kind: type[Section], **objects: Any) -> Section:
    """The dataclass that holds the settings under `key`."""
    node = {"_target_": f"{kind.__module__}.{kind.__name__}", **settings[key]}
    check_types(node, f"{key}.")
    return build(key, node, **objects)


def bind(key: str, node: dict[str, Any]) -> Callable[..., Any]:
    """The node's `_target_` with its settings filled in, not yet called."""
    try:
        return instantiate(node, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ValueError(f"{key}: {error.__cause__ or error}") from error


def check_types(node: Any, prefix: str = "") -> None:
    """Compare each setting with its target's annotation. Python would take `broadcast_buffers=nope` for true."""
    if not isinstance(node, dict):
        return
    hints = _annotations(node["_target_"]) if _has_target(node) else {}
    for name, value in node.items():
        filled_later = value is None and prefix + name in _FILLED_IF_NULL
        if name in hints and not filled_later and not _fits(value, hints[name]):
            raise TypeError(f"{prefix}{name}={value!r} is not valid. It takes {_describe(hints[name])}.")
        check_types(value, f"{prefix}{name}.")


def _has_target(node: Any) -> bool:
    return isinstance(node, dict) and "_target_" in node


def _annotations(target: str) -> dict[str, Any]:
    called = get_object(target)
    try:
        return typing.get_type_hints(called.__init__ if isinstance(called, type) else called)  # type: ignore[misc]
    except (NameError, TypeError):  # names that exist only for type checkers
        return {}


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, UnionType):
        return any(_fits(value, option) for option in arguments)
    if _has_target(value) or hint is Any:
        return True
    if origin is typing.Literal:
        return value in arguments
    if origin in (int, float):
        return isinstance(value, (int, origin)) and not isinstance(value, bool)
    if not isinstance(origin, type):
        return True
    if issubclass(origin, Iterable) and not issubclass(origin, (str, Mapping)):
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value if len(arguments) == 1)
    return issubclass(type(value), origin)


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, UnionType):
        return " or ".join(dict.fromkeys(map(_describe, arguments)))
    if origin is typing.Literal:
        return " or ".join(map(str, arguments))
    name = "null" if origin is type(None) else origin.__name__
    return f"{name} of {_describe(arguments[0])}" if len(arguments) == 1 else name
