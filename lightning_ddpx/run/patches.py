"""Changes single objects for a while. No class is changed, so others of their kind are not affected."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_UNSET = object()


class Double:
    """Passes for `original` with code that reads or sets its attributes, or asks for its class."""

    def __init__(self, original: Any, helper: Any) -> None:
        vars(self).update(ddpx_original=original, ddpx_helper=helper)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.ddpx_original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["ddpx_original"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.ddpx_original, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return type(self), (self.ddpx_original, self.ddpx_helper)


@contextlib.contextmanager
def assigned(owner: object, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    before = own.get(name, _UNSET)
    own[name] = value
    try:
        yield
    finally:
        if before is _UNSET:
            own.pop(name, None)
        else:
            own[name] = before


def wrapped(owner: object, name: str, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """In here, `owner.name(...)` calls `replacement(original, ...)`."""
    return assigned(owner, name, functools.partial(replacement, getattr(owner, name)))


@contextlib.contextmanager
def extended(owner: object, mixin: type, **attributes: Any) -> Iterator[None]:
    """In here, `owner` is of a subclass of its class, whose methods are the mixin's, and has these attributes."""
    plain: type = type(owner)
    with contextlib.ExitStack() as undo:
        for name, value in attributes.items():
            undo.enter_context(assigned(owner, name, value))
        if not isinstance(owner, mixin):
            owner.__class__ = _subclass(mixin, _with_own_methods(owner, mixin, undo))
            undo.callback(setattr, owner, "__class__", plain)
        yield


def _with_own_methods(owner: object, mixin: type, undo: contextlib.ExitStack) -> type:
    """A method that someone has set on the object would hide the mixin's, so it moves to a class below the mixin."""
    own = vars(owner)
    methods = {name: own.pop(name) for name in list(own) if callable(getattr(mixin, name, None))}
    if not methods:
        return type(owner)
    undo.callback(own.update, methods)
    return type(type(owner).__name__, (type(owner),), {name: staticmethod(one) for name, one in methods.items()})


@functools.lru_cache(maxsize=32)
def _subclass(mixin: type, plain: type) -> type:
    return type(plain.__name__, (mixin, plain), {})  # the same name, which profilers show
