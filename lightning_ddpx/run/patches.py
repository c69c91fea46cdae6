"""Changes single objects for a while. No class is changed, so others of their kind are not affected."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_UNSET = object()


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
            owner.__class__ = _subclass(mixin, plain)
            undo.callback(setattr, owner, "__class__", plain)
        yield


@functools.cache
def _subclass(mixin: type, plain: type) -> type:
    return type(plain.__name__, (mixin, plain), {})  # the same name, which profilers show
