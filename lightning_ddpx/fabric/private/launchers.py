"""Mixins for the launchers of both of Fabric's packages, and for the part of the strategy that chooses one."""

import contextlib
import subprocess
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from lightning_ddpx.comm.groups import disconnect
from lightning_ddpx.sync.wrapper import DistributedDataParallel
from lightning_ddpx.trainer.private.launchers import connect_through, start_scripts

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy
    from lightning.fabric.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
else:
    DDPStrategy = _MultiProcessingLauncher = _SubprocessScriptLauncher = object


class Launching(DDPStrategy):
    """`DDPStrategy`, with public names for the private parts that ours needs."""

    launchers: tuple[type["ScriptLaunching"], type["ProcessLaunching"]]
    timeout: float

    def on_exception(self, error: BaseException) -> None:
        raise NotImplementedError

    def meet(self) -> None:
        """Make torch's default group, unless there is one."""
        raise NotImplementedError

    def scripts_launched_here(self) -> dict[int, subprocess.Popen]:
        """By rank."""
        scripts = self.launcher.procs if isinstance(self.launcher, ScriptLaunching) else []
        return dict(enumerate(scripts, start=self.node_rank * self.num_processes + 1))

    def make_default_group(self, store: dist.Store) -> None:
        """As Fabric would, but through this store."""
        connect_through(self, store)

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        self.meet()
        super()._setup_distributed()

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        self._backward_sync_control = SyncControl()  # type: ignore[assignment]
        for_scripts, for_processes = self.launchers
        if self._start_method == "popen":
            self._launcher = launcher = for_scripts(self.cluster_environment, self.num_processes, self.num_nodes)
            launcher._strategy = self
        else:
            self._launcher = for_processes(self, start_method=self._start_method)


class SyncControl:
    """Fabric's own takes only torch's wrapper."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        if not isinstance(module, DistributedDataParallel):
            raise TypeError(f"no_backward_sync needs a module from this Fabric's setup, not a {type(module).__name__}.")
        return module.no_sync() if enabled else contextlib.nullcontext()


class ScriptLaunching(_SubprocessScriptLauncher):
    """Without Fabric's observer, which kills this rank within 5 s of another's failure, even while it saves."""

    _strategy: Launching

    def launch(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        start_scripts(self, self._strategy)
        return _reporting(self._strategy, function, *args, **kwargs)


class ProcessLaunching(_MultiProcessingLauncher):
    _strategy: Launching

    def launch(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        return super().launch(partial(_in_a_process, self._strategy, function), *args, **kwargs)


def _reporting(strategy: Launching, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (Exception, KeyboardInterrupt) as error:
        strategy.on_exception(error)
        raise


def _in_a_process(strategy: Launching, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return _reporting(strategy, function, *args, **kwargs)
    finally:
        disconnect()  # a forked process runs no exit handlers
