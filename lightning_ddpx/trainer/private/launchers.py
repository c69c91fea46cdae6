"""Mixins for the launchers of both of Lightning's packages, and for the part of the strategy that chooses one."""

import contextlib
import multiprocessing.connection
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from functools import partial
from itertools import chain
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities import apply_to_collection
from torch import nn
from torch.multiprocessing import ProcessExitedException

from lightning_ddpx.comm.groups import disconnect
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.run import processes
from lightning_ddpx.run.patches import assigned
from lightning_ddpx.sharding.assembly import whole_tables_only_if
from lightning_ddpx.sharding.pending import PendingRows
from lightning_ddpx.trainer.packages import fabric_of, package_of, sigterm_class
from lightning_ddpx.trainer.private.signals import sigterm_exit

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
else:
    DDPStrategy = _MultiProcessingLauncher = _SubprocessScriptLauncher = object

_STOPPED = "stopped by SIGTERM"  # what the first rank sends its parent in place of results


class Launching(DDPStrategy):
    """`DDPStrategy`, with public names for the private parts that ours needs."""

    launchers: tuple[type["ScriptLaunching"], type["ProcessLaunching"]]
    timeout: float
    withholding: contextlib.ExitStack | None = None

    @property
    def requeue_signal(self) -> int | None:
        cluster: Any = self.cluster_environment
        is_slurm = isinstance(cluster, fabric_of(cluster).plugins.environments.SLURMEnvironment)
        return cluster.requeue_signal if is_slurm else None

    def use_layer_sync(self, ours: LayerSync) -> None:
        if type(self._layer_sync) is package_of(self).plugins.TorchSyncBatchNorm:
            self._layer_sync = ours

    def ranks_launched_here(self) -> list[Any]:
        """`subprocess.Popen` objects, or `multiprocessing.Process` objects under spawn and fork."""
        launcher: Any = self.launcher
        kinds = package_of(self).strategies.launchers
        is_lightnings = isinstance(launcher, kinds._SubprocessScriptLauncher | kinds._MultiProcessingLauncher)
        return list(launcher.procs) if is_lightnings else []

    def scripts_launched_here(self) -> dict[int, subprocess.Popen]:
        """By rank."""
        return self.launcher.children if isinstance(self.launcher, ScriptLaunching) else {}

    def make_default_group(self, store: dist.Store) -> None:
        """As Lightning's `setup_distributed` would, but through this store."""
        fabric_of(self).utilities.seed.reset_seed()
        connect_through(self, store)

    def setup_environment(self) -> None:
        super().setup_environment()
        if isinstance(self.launcher, ProcessLaunching):
            self.launcher.note_meeting(self.local_rank)

    def withhold_checkpoints(self, trainer: Trainer | None, all_callbacks: bool = False) -> None:
        """Until `teardown`. This process has neither trained nor restored, so `on_exception` must not save."""
        if trainer is None or self.withholding is not None:
            return
        callbacks = [] if all_callbacks else trainer.callbacks  # type: ignore[attr-defined]
        saving = package_of(self).callbacks.Checkpoint
        self.withholding = undo = contextlib.ExitStack()
        undo.enter_context(assigned(trainer, "callbacks", [one for one in callbacks if not isinstance(one, saving)]))
        undo.enter_context(assigned(trainer, "save_checkpoint", lambda *_, **__: None))

    def teardown(self) -> None:
        if self.withholding is not None:
            self.withholding.close()
            self.withholding = None
        super().teardown()

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        for_scripts, for_processes = self.launchers
        if self._start_method == "popen":
            self._launcher = for_scripts(self.cluster_environment, self.num_processes, self.num_nodes)
        else:
            self._launcher = for_processes(self, start_method=self._start_method)


class ScriptLaunching(_SubprocessScriptLauncher):
    """Without Lightning's observer, which kills this rank within 5 s of another's failure, even while it saves."""

    @property
    def children(self) -> dict[int, subprocess.Popen]:
        return dict(enumerate(self.procs, start=self.cluster_environment.node_rank() * self.num_processes + 1))

    def launch(self, function: Callable, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        start_scripts(self, trainer.strategy)
        try:
            return function(*args, **kwargs)
        except RankError as error:
            has_met = trainer.strategy.withholding is None  # otherwise this rank has ended the others itself
            if has_met and any(child.poll() == -signal.SIGTERM for child in self.procs):  # it came between two runs
                raise sigterm_exit(self) from error
            raise


class ProcessLaunching(_MultiProcessingLauncher):
    """Under spawn and fork, Lightning handles exceptions only in the parent, which is not a rank."""

    _strategy: Launching
    has_met: Any = None  # a flag for each rank, in shared memory
    has_sigterm = False
    deserter: int | None = None

    def launch(self, function: Callable, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        self.procs, self.has_sigterm, self.deserter = [], False, None
        self.has_met = multiprocessing.get_context(self._start_method).RawArray("b", self._strategy.num_processes)
        is_over, others = threading.Event(), multiprocessing.active_children()
        threading.Thread(target=self.supervise, args=[self.has_met, is_over], daemon=True).start()
        try:
            with processes.handling_sigterm(partial(self.pass_on_sigterm, os.getpid(), others)):
                results = super().launch(function, *args, trainer=trainer, **kwargs)
            if self.has_sigterm:  # it came after the ranks' last vote
                raise sigterm_exit(self)
            return results
        except ProcessExitedException as error:
            self._strategy.withhold_checkpoints(trainer)
            if self.deserter is not None:
                rank = self._strategy.node_rank * self._strategy.num_processes + self.deserter
                raise RankError(processes.describe_early_exit(rank, self.procs[self.deserter].exitcode or 0)) from None
            if processes.is_from_sigterm(error.exit_code):
                raise sigterm_exit(self) from None
            raise
        except BaseException as error:
            ranks_ran_callbacks = isinstance(error, sigterm_class(self))
            self._strategy.withhold_checkpoints(trainer, all_callbacks=ranks_ran_callbacks)
            raise
        finally:
            is_over.set()
            self.has_met = None

    def supervise(self, has_met: Any, is_over: threading.Event) -> None:
        """torch ends the other ranks if one fails, but not if it exits with 0."""
        while not self.procs:
            if is_over.wait(0.02):
                return
        if self.has_sigterm:  # Python drops what a handler raises in the middle of a fork
            self.kill(signal.SIGTERM)
        self.deserter = processes.find_deserter(self.procs, has_met, is_over)
        if self.deserter is not None:
            self.kill(signal.SIGKILL)

    def pass_on_sigterm(self, parent: int, other_children: list[BaseProcess]) -> None:
        if os.getpid() != parent:  # a forked rank has inherited the handler, and has yet to begin
            os._exit(processes.status_after_sigterm())
        self.has_sigterm = True
        if not self.procs:  # starting them blocks for ever if one dies before it has read the pickled Trainer
            for rank in set(multiprocessing.active_children()) - set(other_children):
                rank.kill()
            raise sigterm_exit(self)
        self.kill(signal.SIGTERM)

    def kill(self, signum: int) -> None:
        """Lightning's asks each process whether it lives, which can take its exit code from torch's `join`."""
        ended = multiprocessing.connection.wait([process.sentinel for process in self.procs], timeout=0)
        for process in self.procs:
            if process.pid is not None and process.sentinel not in ended:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signum)

    def note_meeting(self, local_rank: int) -> None:
        if self.has_met is not None:
            self.has_met[local_rank], self.has_met = True, None  # which could not be pickled again

    def _wrapping_function(
        self, number: int, trainer: Any, function: Callable, args: Any, kwargs: Any, results: Any, *rest: Any
    ) -> None:  # type: ignore[override]
        processes.stop_handling_sigterm()  # or Lightning would call the parent's handler after its own
        if self._start_method == "spawn":  # Lightning would do this too, and so read every table whole
            apply_to_collection((args, kwargs), nn.Module, _unshare)
            self._start_method = "forkserver"
        try:
            super()._wrapping_function(number, trainer, function, args, kwargs, results, *rest)
        except BaseException as error:
            if not (isinstance(error, sigterm_class(self)) and trainer.received_sigterm):
                self._strategy.on_exception(error)
                raise
            package_of(self).trainer.call._interrupt(trainer, error)
            trainer._teardown()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if number == 0:  # the ranks exit with 0, since torch would end the others at the first that does not
                results.put(_STOPPED)
        finally:
            disconnect()  # a forked process runs no exit handlers

    def _recover_results_in_main_process(self, worker_output: Any, trainer: Trainer) -> None:
        if worker_output == _STOPPED:
            raise sigterm_exit(self)
        super()._recover_results_in_main_process(worker_output, trainer)

    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        with whole_tables_only_if(self._strategy.local_rank == 0 and trainer.state.fn == TrainerFn.FITTING):
            return super()._collect_rank_zero_results(trainer, results)


def connect_through(strategy: Any, store: dist.Store) -> None:
    """Make torch's default group, for the Trainer's strategy or Fabric's."""
    device = None if strategy.root_device.type == "cpu" else strategy.root_device
    connect = fabric_of(strategy).utilities.distributed._init_dist_connection
    backend = strategy._get_process_group_backend()
    connect(strategy.cluster_environment, backend, store=store, timeout=strategy._timeout, device_id=device)


def start_scripts(launcher: Any, strategy: Any) -> None:
    """Start this machine's other ranks, unless a cluster has, for the Trainer's launcher or Fabric's."""
    cluster = launcher.cluster_environment
    cluster.validate_settings(num_devices=launcher.num_processes, num_nodes=launcher.num_nodes)
    if not cluster.creates_processes_externally:
        with processes.launching_ranks():
            launcher._call_children_scripts()
        processes.observe(strategy.scripts_launched_here(), strategy.timeout)
    fabric_of(launcher).utilities.distributed._set_num_threads_if_needed(num_processes=launcher.num_processes)


def _unshare(module: nn.Module) -> nn.Module:
    """Spawned processes get their CPU tensors in memory that they all share."""
    for tensor in chain(module.parameters(), module.buffers()):
        if not isinstance(tensor, PendingRows) and tensor.is_cpu:
            tensor.data = tensor.data.clone()
    return module
