"""Replaces methods of single objects for a while."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any


class Patches(contextlib.ExitStack):
    def wrap(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Until this closes, `owner.name(...)` calls `replacement(original, ...)`."""
        original, before = getattr(owner, name), vars(owner).get(name)
        vars(owner)[name] = partial(replacement, original)
        self.callback(lambda: vars(owner).pop(name) if before is None else vars(owner).update({name: before}))
