"""Registers the strategies' names with Lightning's packages, in whichever order those and ours are imported.

`pytorch_lightning` is not imported for that: it would take over the logger of `lightning`'s messages, and may be a
version that we do not support.
"""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lightning_ddpx import fabric
from lightning_ddpx.run.options import register_names
from lightning_ddpx.trainer.private.versions import SEEN
from lightning_ddpx.trainer.strategy import DDPXStrategy


def register() -> None:
    _register_with("StrategyRegistry", DDPXStrategy, importlib.import_module("lightning.pytorch.strategies"))
    _register_with("STRATEGY_REGISTRY", fabric.DDPXStrategy, importlib.import_module("lightning.fabric.strategies"))
    for package, registry, ours in (
        ("pytorch_lightning", "StrategyRegistry", "lightning_ddpx.pytorch_lightning"),
        ("lightning_fabric", "STRATEGY_REGISTRY", "lightning_ddpx.fabric.standalone"),
    ):
        _after_import(f"{package}.strategies", partial(_register_with, registry, partial(_build, ours)))


def _register_with(registry: str, build: Callable[..., Any], strategies: ModuleType) -> None:
    try:
        register_names(getattr(strategies, registry), build)
    except Exception as error:  # it must not break the import for those who use other strategies
        version = sys.modules[strategies.__name__.partition(".")[0]].__version__
        warnings.warn(
            f'strategy="ddpx" could not be registered with {strategies.__name__} {version} ({error!r}). Upgrade '
            f"lightning-ddpx, or install a release from {SEEN[0]} to {SEEN[-1]}.",
            stacklevel=1,
        )


def _build(module: str, **arguments: Any) -> Any:
    return importlib.import_module(module).DDPXStrategy(**arguments)


def _after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, action))


class _ImportWatch:
    """A finder that leaves the finding to the others, and adds `action` to the loading of one module."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._is_finding = name, action, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            spec.loader = _LoaderThenAction(spec.loader, self._action)  # type: ignore[assignment]
        return spec


class _LoaderThenAction:
    def __init__(self, loader: Any, action: Callable[[ModuleType], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)
