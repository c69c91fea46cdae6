"""The Fabric strategy."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_ddpx.comm.groups import check_backend, close_destroyed_teams, find_team, renew_aborted_group, world_team
from lightning_ddpx.comm.rendezvous import EarlySigterm
from lightning_ddpx.comm.team import DEFAULT_GRACE_SECONDS, Solo, Team
from lightning_ddpx.fabric.loaders import Loader
from lightning_ddpx.fabric.private.for_lightning import StrategyBase
from lightning_ddpx.fabric.private.launchers import Launching
from lightning_ddpx.fabric.private.loaders import rebuilder
from lightning_ddpx.fabric.run import Run
from lightning_ddpx.run import collectives, options, processes, startup
from lightning_ddpx.run.patches import assigned, wrapped
from lightning_ddpx.sharding.assembly import whole_tables_only_if
from lightning_ddpx.sharding.clipping import clip_by_norm, clip_by_value
from lightning_ddpx.sharding.shard import split_tables
from lightning_ddpx.sync.arguments import DEFAULT_BUCKET_SIZE_MB
from lightning_ddpx.sync.wrapper import DistributedDataParallel
from lightning_ddpx.trainer import checkpoints
from lightning_ddpx.trainer.packages import describe_strategy, fabric_of
from lightning_ddpx.trainer.private.checking import check_lightning


class StrategyHooks(options.Options, Launching):
    """Data-parallel training in a loop of your own, in which N ranks train what one process would.

    The arguments are those of `lightning_ddpx.DDPXStrategy`, of Fabric's `DDPStrategy` and of torch's wrapper. With
    `check_replicas_every_n_steps=0`, replicas are compared after each `fabric.save`.
    """

    grace_period = DEFAULT_GRACE_SECONDS
    _launched: Run | None = None
    _is_saving: bool = False

    def __init__(
        self,
        backend: str = "auto",
        bucket_size_mb: float = DEFAULT_BUCKET_SIZE_MB,
        broadcast_buffers: bool | None = True,
        grad_sync: str = "auto",
        shard_optimizer: bool = False,
        timeout: float | timedelta | None = 1800,
        *,
        check_replicas_every_n_steps: int | None = 0,
        uneven: Literal["auto", "exact", "pad"] = "auto",
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        process_group_backend: str | None = None,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision: Any = None,
        **torchs: Any,
    ) -> None:
        check_lightning(self)
        options.check_start_method(start_method)
        self.choose_sync(bucket_size_mb, broadcast_buffers, grad_sync, shard_optimizer, torchs)
        self.choose_run(backend, process_group_backend, timeout, check_replicas_every_n_steps, uneven)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision=precision,
            process_group_backend=options.torch_backend(self.backend),
            timeout=options.torch_timeout(self.timeout),
            start_method=start_method,
        )

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        options.register_names(strategy_registry, cls)

    @property
    def own_rows(self) -> slice:
        """Which rows of the current batch count. All, but for those that were repeated to keep this rank in step."""
        return self._run.steps.own_rows()

    def __repr__(self) -> str:
        return describe_strategy(f"{fabric_of(self).__name__}.Fabric")

    def __deepcopy__(self, _: Any) -> "StrategyHooks":
        """A module that has been set up holds its strategy, and users copy modules."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_launched": None}

    # Starting and ending

    def meet(self) -> None:
        check_backend(self.backend, self.root_device)
        renew_aborted_group()
        close_destroyed_teams()
        if self.world_size > 1 and not dist.is_initialized():
            try:
                startup.meet(self)
            except EarlySigterm:
                raise SystemExit(processes.status_after_sigterm()) from None

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._launched is not None and self._launched.is_open:  # launched again, with the same modules
            return
        processes.forgive_ranks()
        self._launched = run = Run(self._ranks, self.root_device, self)
        run.open(self.on_exception)
        if (scaler := getattr(self.precision, "scaler", None)) is not None:
            run.optimizers.watch_scaler(scaler)
        self.resolved_backend = run.team.transport(self.root_device, self.backend).name

    def on_exception(self, error: BaseException) -> None:
        if self._launched is not None and self._launched.is_open:
            self._launched.fail(error)
        processes.end_ranks(list(self.scripts_launched_here().values()))

    def teardown(self) -> None:
        if self._launched is not None:
            self._launched.close()
        super().teardown()

    # Setting up

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:  # type: ignore[override]
        return self._run.wrap(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._run.optimizers.add(optimizer)
        return optimizer

    def process_dataloader(self, dataloader: DataLoader) -> Any:
        return dataloader if self.world_size == 1 else Loader(self._run, dataloader, rebuilder(self))

    # Steps. `backward` is not among them, or Fabric would forbid `loss.backward()`

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        return self._run.step(optimizer, partial(super().optimizer_step, optimizer, **kwargs))

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        parameters = list(self.precision.main_params(optimizer))
        tables = split_tables().keys() & set(map(id, parameters))
        if not tables and not any(one.grad is not None and one.grad.is_sparse for one in parameters):
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        self.precision.unscale_gradients(optimizer)
        return clip_by_norm(self._ranks, parameters, tables, max_norm, float(norm_type), error_if_nonfinite)

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self.precision.unscale_gradients(optimizer)
        clip_by_value(self.precision.main_params(optimizer), clip_val)

    # Checkpoints

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_unwrapped(module))

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        super().load_module_state_dict(_unwrapped(module), state_dict, strict)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if not self._run.optimizers.is_split(optimizer):
            return super().get_optimizer_state(optimizer)
        return self._run.optimizers.whole_state(optimizer, for_all=not self._is_saving)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        with contextlib.ExitStack() as undo:
            undo.enter_context(assigned(self, "_is_saving", True))
            undo.enter_context(whole_tables_only_if(self.is_global_zero))
            if checkpoints.can_replace(self.checkpoint_io, path, storage_options):
                undo.enter_context(wrapped(self.checkpoint_io, "save_checkpoint", _replace))
            super().save_checkpoint(path, state, storage_options, filter)
        self._run.check_replicas(one.module for one in state.values() if isinstance(one, DistributedDataParallel))

    # Collectives

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        collectives.barrier(self._ranks)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return collectives.broadcast(self._ranks, obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return collectives.decide(self._ranks, decision, unanimous=all)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        with self._run.steps.fabrics_collective("fabric.all_reduce"):
            return collectives.reduce(self._team(group), tensor, reduce_op, self._run.evenness)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        with self._run.steps.fabrics_collective("fabric.all_gather", sync_grads):
            return collectives.all_gather(self._team(group), tensor, sync_grads, self._run.evenness)

    @property
    def _run(self) -> Run:
        if self._launched is None:
            raise RuntimeError("Call fabric.launch() first.")
        return self._launched

    @property
    def _ranks(self) -> Team:
        return world_team() if self.world_size > 1 else Solo()  # an earlier Fabric may have left a group

    def _team(self, group: Any) -> Team:
        return self._ranks if group is None or self.world_size == 1 else find_team(group)


class DDPXStrategy(StrategyHooks, StrategyBase):
    __doc__ = StrategyHooks.__doc__


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, DistributedDataParallel) else module


def _replace(_: Callable, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    checkpoints.replace(checkpoint, path)
