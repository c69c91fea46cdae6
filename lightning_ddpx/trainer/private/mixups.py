"""Names the right import when a Trainer is given a module or a callback of Lightning's other package."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ddpx.trainer.packages import loaded_packages, package_of
from lightning_ddpx.trainer.private import pins
from lightning_ddpx.trainer.private.checking import holds

_OURS = {"lightning.pytorch": "lightning_ddpx", "pytorch_lightning": "lightning_ddpx.pytorch_lightning"}
_IN_BOTH = ("ContrastiveModule", "StepProfiler")


def explain_mixups() -> None:
    """A Trainer refuses them before any hook runs, so this adds to a check that it makes only when about to raise."""
    for package in loaded_packages():
        if not holds(package, pins.MIXUPS):  # it may be one that nobody uses with us
            continue
        for module in (package.utilities.compile, package.utilities.model_helpers):
            if not isinstance(module._check_mixed_imports, partial):
                module._check_mixed_imports = partial(_check, package, module._check_mixed_imports)


def _check(package: Any, original: Callable[[object], None], instance: object) -> None:
    theirs = package_of(instance)
    kinds = theirs.LightningModule, theirs.LightningDataModule, theirs.Callback
    if theirs is package or not isinstance(instance, kinds):
        original(instance)
        return
    ours = (base for base in type(instance).__mro__ if base.__module__.startswith("lightning_ddpx."))
    name = next((base.__name__ for base in ours if base.__name__ in _IN_BOTH), None)
    home = package.__name__ if name is None else _OURS[package.__name__]
    name = name or next(kind.__name__ for kind in kinds if isinstance(instance, kind))
    raise TypeError(
        f"{type(instance).__qualname__} is built on {theirs.__name__}, but the Trainer is from {package.__name__}. Use "
        f"`from {theirs.__name__} import Trainer`, or build it on `from {home} import {name}`."
    )
