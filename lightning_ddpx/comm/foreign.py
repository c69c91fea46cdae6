"""Sees the calls that user code makes to torch.distributed, in backward and in compiled code too.

Each is an operator of torch's dispatcher. A kernel in front of those operators costs other operators nothing, and does
not stand in the compiler's way, as a dispatch mode would.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_ddpx._torch import C10D_OPERATORS, in_backward, tree_leaves

_KEY = torch.DispatchKey.BackendSelect  # every call passes it, after autograd


class ForeignCall(NamedTuple):
    name: str  # as in torch.distributed
    arguments: tuple[Any, ...]
    matching: int | None  # the argument whose tensors must have the same sizes on all ranks

    @property
    def group(self) -> dist.ProcessGroup:
        return dist.ProcessGroup.unbox(next(one for one in self.arguments if isinstance(one, torch.ScriptObject)))

    @property
    def tensors(self) -> list[torch.Tensor]:
        has_own_sizes = self.name == "all_to_all_single" and any(self.arguments[3:5])
        return [] if self.matching is None or has_own_sizes else tree_leaves(self.arguments[self.matching])


Watcher = Callable[[ForeignCall], None]


class _Thread(threading.local):
    is_watched = True


_THREAD = _Thread()
_WATCHERS: list[tuple[Watcher, threading.Thread]] = []
_LIBRARIES: list[torch.library.Library] = []  # its kernels go when it is freed


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """In here, `watcher` runs before each call of this thread or of autograd, unless a newer one does."""
    if not _WATCHERS:
        _LIBRARIES.append(_intercept())
    entry = watcher, threading.current_thread()
    _WATCHERS.append(entry)
    try:
        yield
    finally:
        _WATCHERS.remove(entry)
        if not _WATCHERS:
            _LIBRARIES.clear()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For calls of our own, on which the ranks have agreed."""
    before, _THREAD.is_watched = _THREAD.is_watched, False
    try:
        yield
    finally:
        _THREAD.is_watched = before


def _intercept() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for operator, (name, matching) in C10D_OPERATORS.items():
        kernel = partial(_kernel, getattr(torch.ops.c10d, operator).default, name, matching)
        library.impl(operator, kernel, _KEY.name, with_keyset=True)
    return library


def _kernel(operator: Any, name: str, matching: int | None, keys: torch.DispatchKeySet, *args: Any, **kw: Any) -> Any:
    for watcher, thread in _WATCHERS[-1:]:
        if _THREAD.is_watched and (thread is threading.current_thread() or in_backward()):
            with unwatched():
                watcher(ForeignCall(name, args, matching))
    return operator.redispatch(keys.remove(_KEY), *args, **kw)
