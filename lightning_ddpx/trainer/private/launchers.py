"""Lightning's launchers, and the part of the strategy that chooses one."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities import apply_to_collection
from torch import nn

from lightning_ddpx.comm.groups import disconnect
from lightning_ddpx.run.processes import launching_ranks
from lightning_ddpx.sharding.assembly import whole_tables_only_if
from lightning_ddpx.sharding.pending import PendingRows


class StrategyBase(DDPStrategy):
    """`DDPStrategy`, with public names for the private parts that ours needs."""

    def use_layer_sync(self, ours: LayerSync) -> None:
        if type(self._layer_sync) is TorchSyncBatchNorm:
            self._layer_sync = ours

    def ranks_launched_here(self) -> list[Any]:
        """`subprocess.Popen` objects, or `multiprocessing.Process` objects under spawn and fork."""
        launcher = self.launcher
        is_lightnings = isinstance(launcher, _SubprocessScriptLauncher | _MultiProcessingLauncher)
        return list(launcher.procs) if is_lightnings else []  # type: ignore[union-attr]

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        if self._start_method == "popen":
            self._launcher = ScriptLauncher(self.cluster_environment, self.num_processes, self.num_nodes)
        else:
            self._launcher = ProcessLauncher(self, start_method=self._start_method)


class ScriptLauncher(_SubprocessScriptLauncher):
    def _call_children_scripts(self) -> None:
        with launching_ranks():
            super()._call_children_scripts()


class ProcessLauncher(_MultiProcessingLauncher):
    """Under spawn and fork, Lightning handles exceptions only in the parent, which is not a rank."""

    def _wrapping_function(
        self, number: int, trainer: Any, function: Callable, args: Any, kwargs: Any, *rest: Any
    ) -> None:  # type: ignore[override]
        if self._start_method == "spawn":  # Lightning would do this too, and so read every table whole
            apply_to_collection((args, kwargs), nn.Module, _unshare)
            self._start_method = "forkserver"
        try:
            super()._wrapping_function(number, trainer, function, args, kwargs, *rest)
        except BaseException as error:
            self._strategy.on_exception(error)
            raise
        finally:
            disconnect()  # a forked process runs no exit handlers

    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        with whole_tables_only_if(self._strategy.local_rank == 0 and trainer.state.fn == TrainerFn.FITTING):
            return super()._collect_rank_zero_results(trainer, results)


def _unshare(module: nn.Module) -> nn.Module:
    """Spawned processes get their CPU tensors in memory that they all share."""
    for tensor in chain(module.parameters(), module.buffers()):
        if not isinstance(tensor, PendingRows) and tensor.is_cpu:
            tensor.data = tensor.data.clone()
    return module
