"""The Lightning strategy."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import LayerSync, TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_ddpx.comm.groups import check_backend, connect, disconnect, find_team, resolve_backend, working_alone
from lightning_ddpx.comm.team import Team
from lightning_ddpx.data.lengths import agree_on_length
from lightning_ddpx.sharding.assembly import whole_tables_only_if
from lightning_ddpx.sharding.embedding import shards_in
from lightning_ddpx.sharding.state import whole_state
from lightning_ddpx.sync.batchnorm import restore_batch_norm, synchronize_batch_norm
from lightning_ddpx.sync.replicas import Inventory, check_identical, check_same_tensors, shard_tables
from lightning_ddpx.sync.wrapper import DistributedDataParallel, check_grad_sync
from lightning_ddpx.trainer import calls, internals, options, processes
from lightning_ddpx.trainer.lockstep import Lockstep
from lightning_ddpx.trainer.metrics import Metrics
from lightning_ddpx.trainer.patches import Patches
from lightning_ddpx.trainer.shards import Shards, map_checkpoint, sparing_tables


class DDPXStrategy(internals.StrategyBase):
    """Data-parallel training in which N ranks train and score what one process would.

    Args:
        backend: "shm", "gloo" or "nccl". "auto" is nccl on CUDA, shm for CPU ranks of one host, and otherwise gloo.
        bucket_size_mb: How much gradient, in MiB, travels together.
        broadcast_buffers: Whether all ranks get rank 0's buffers before each training step and before validation.
        grad_sync: "overlapped", "synchronous", or "no_sync", under which replicas drift apart. "auto" is the faster
            of the first two for the backend.
        shard_optimizer: Whether each rank steps, and keeps the optimizer's state of, only its share of the parameters.
        timeout: How long a rank waits for the others before the job ends, in seconds or as a timedelta.
        check_replicas_every_n_steps: How often to check that parameters are the same on all ranks. 0 is never.

    The other arguments are those of `DDPStrategy`.
    """

    strategy_name = "ddpx"

    def __init__(
        self,
        backend: str = "auto",
        bucket_size_mb: float = options.DEFAULT_BUCKET_SIZE_MB,
        broadcast_buffers: bool = True,
        grad_sync: str = "auto",
        shard_optimizer: bool = False,
        timeout: float | timedelta | None = 1800,
        *,
        check_replicas_every_n_steps: int = 0,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        process_group_backend: str | None = None,
        bucket_cap_mb: float | None = None,
        ddp_comm_hook: Callable | None = None,
        ddp_comm_state: object | None = None,
        ddp_comm_wrapper: Callable | None = None,
        model_averaging_period: int | None = None,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        **needless: bool,
    ) -> None:
        options.check_others(needless)
        options.check_start_method(start_method)
        options.check_comm_hook(ddp_comm_hook, ddp_comm_state, ddp_comm_wrapper, model_averaging_period, grad_sync)
        check_grad_sync(grad_sync)
        self.backend = options.resolve_backend(backend, process_group_backend)
        self.bucket_size_mb = options.resolve_bucket_size(bucket_size_mb, bucket_cap_mb)
        self.broadcast_buffers = options.check_flag("broadcast_buffers", broadcast_buffers)
        self.grad_sync = grad_sync
        self.shard_optimizer = options.check_sharding(shard_optimizer, grad_sync)
        self.timeout = options.resolve_timeout(timeout)
        self.check_replicas_every_n_steps = options.check_interval(
            "check_replicas_every_n_steps", check_replicas_every_n_steps
        )
        self.resolved_backend: str | None = None  # known once a run has begun
        self._comm_hook = ddp_comm_hook, ddp_comm_state, ddp_comm_wrapper
        self._patches: Patches | None = None
        self._shards: Shards | None = None
        self._steps: Lockstep | None = None
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=options.torch_backend(self.backend),
            # Ranks take seconds to start, and our own timeout should come first, since its message says more.
            timeout=timedelta(seconds=self.timeout + 30),
            start_method=start_method,
        )

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, method in (
            ("ddpx", "popen"),
            ("ddpx_spawn", "spawn"),
            ("ddpx_fork", "fork"),
            ("ddpx_notebook", "fork"),
        ):
            description = f"lightning_ddpx's data-parallel strategy, with start_method={method!r}"
            strategy_registry.register(name, cls, description=description, override=True, start_method=method)

    def validate_devices(self) -> None:
        """Raise if the backend does not fit the Trainer's devices. Works before any rank has started."""
        check_backend(self.backend, self.root_device)

    # Starting and ending a run

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        if self.parallel_devices:  # the Trainer calls this while it is built
            check_backend(self.backend, self.parallel_devices[0])

    def setup_distributed(self) -> None:
        with processes.ending_with_launcher():
            super().setup_distributed()

    def setup_environment(self) -> None:
        super().setup_environment()
        processes.forgive_ranks()
        if self.precision_plugin.precision == "64-true":  # or a checkpoint's weights would pass through float32
            self.precision_plugin.convert_module(self._module)
        self._patches = Patches()
        self._patches.enter_context(working_alone(self.world_size == 1))  # an earlier Trainer may have left a group
        team = connect(None, self.backend, self.timeout)
        self.resolved_backend = resolve_backend(team, self.backend, self.root_device)
        internals.take_over_sharding(self._patches, self._trainer)
        if team is not None:
            self._steps = self._keep_in_step(team, self._patches)
            self._patches.wrap(self._trainer, "save_checkpoint", self._save_together)
            shard_tables(self._module)  # before callbacks copy the model

    def setup(self, trainer: Trainer) -> None:
        self.use_layer_sync(_LayerSync())
        if self._steps is not None and self._patches is not None:
            self._steps.metrics.discover()
            if trainer.state.fn != TrainerFn.FITTING:
                inventory = Inventory(self._module)
                check_same_tensors(self._steps.team, "comparing models", inventory.parameters | inventory.buffers())
        with sparing_tables(self._module, everything=self.world_size == 1):
            super().setup(trainer)
        if isinstance(self.model, DistributedDataParallel) and self._patches is not None:
            self._shards = Shards(self._patches, trainer, self._team(), self.model, self.shard_optimizer)
            if self._steps is not None:
                options.warn_of_strays(self._module, self.optimizers)

    def configure_ddp(self) -> None:
        self.model = wrapper = DistributedDataParallel(
            self._module,
            broadcast_buffers=self.broadcast_buffers,
            bucket_size_mb=self.bucket_size_mb,
            grad_sync=self.grad_sync,
            backend=self.backend,
        )
        hook, state, hook_wrapper = self._comm_hook
        if hook is not None:
            wrapper.register_comm_hook(state, hook_wrapper(hook) if hook_wrapper else hook)
        if self._steps is not None:
            self._steps.wrapper = wrapper
        rank_zero_info(f"ddpx: {wrapper.extra_repr()}")

    def on_exception(self, exception: BaseException) -> None:
        self._announce(exception)
        processes.end_ranks(self.ranks_launched_here())

    def teardown(self) -> None:
        if self._steps is not None and not self._trainer.interrupted:
            self._steps.team.exchange("the end of the run")
        if isinstance(self.model, DistributedDataParallel):
            self.model.close()
            self.model = self.lightning_module
        if self._patches is not None:
            self._patches.close()
        if self._steps is not None:
            self._steps.team.monitor.guarded, self._steps.team.on_aside = False, None
            if self._trainer.interrupted:  # the ranks are out of step, so a later run must connect afresh
                disconnect()
        self._patches = self._steps = self._shards = None
        super().teardown()

    # Steps

    def process_dataloader(self, dataloader: object) -> object:
        return dataloader if self._steps is None else agree_on_length(self._steps.team, dataloader)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        return step() if self._steps is None or self._module.automatic_optimization else self._steps.manual_step(step)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.block_backward_sync():  # a step may switch gradients back on
            return super().validation_step(*args, **kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.model.no_sync() if isinstance(self.model, DistributedDataParallel) else contextlib.nullcontext():
            yield

    def pre_backward(self, closure_loss: Tensor) -> None:
        # A loss that depends on no parameter must still lead this rank into the sync.
        if self._steps is not None and self._steps.wrapper is not None and closure_loss.requires_grad:
            closure_loss.register_hook(self._steps.wrapper._backward_started)
        if self._shards is not None:
            self._shards.before_backward(closure_loss)

    def post_backward(self, closure_loss: Tensor) -> None:
        if self._shards is not None:
            self._shards.after_backward()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self._steps is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        if self._shards is not None:
            self._shards.adopt(optimizer)
        if self._module.automatic_optimization:
            closure = partial(self._steps.run_closure, closure, optimizer)
        if isinstance(optimizer, LBFGS):
            closure = partial(self._steps.mean_loss, closure)
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def on_train_start(self) -> None:
        self._discover_metrics()

    def on_test_start(self) -> None:
        self._discover_metrics()

    def on_validation_start(self) -> None:
        self._discover_metrics()
        self._share_buffers()

    def on_train_end(self) -> None:
        self._check_shards()

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with whole_tables_only_if(self.is_global_zero):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if not self._is_split or (team := self._team()) is None:
            return super().optimizer_state(optimizer)
        return whole_state(team, optimizer, shards_in(self._module), self.shard_optimizer)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        mappable = type(self.checkpoint_io) is TorchCheckpointIO and shards_in(self._module)
        mapped = map_checkpoint(checkpoint_path, weights_only) if mappable else None
        return mapped or super().load_checkpoint(checkpoint_path, weights_only)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._shards is not None
        super().load_optimizer_state_dict({"optimizer_states": self._shards.own_states(checkpoint["optimizer_states"])})
        self._shards.keep_state_with_rows()

    # Collectives

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        if (team := self._team()) is not None:
            team.exchange("barrier")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if (team := self._team()) is None else calls.broadcast(team, obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        team = self._team(group)
        return calls.reduce(team, tensor, reduce_op) if team is not None and isinstance(tensor, Tensor) else tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        team = self._team()
        decisions = [bool(decision)] if team is None else team.exchange("reduce_boolean_decision", bool(decision))
        return False not in decisions if all else True in decisions

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if (team := self._team(group)) is not None:
            return calls.all_gather(team, tensor, sync_grads)
        return (tensor if sync_grads else tensor.detach())[None] if torch.distributed.is_initialized() else tensor

    @property
    def _module(self) -> Any:
        return self.lightning_module

    @property
    def _trainer(self) -> Trainer:
        return self._module.trainer

    @property
    def _has_failed(self) -> bool:
        return internals.has_failed(self.lightning_module)

    @property
    def _is_split(self) -> bool:
        """Whether a checkpoint needs every rank."""
        return self.world_size > 1 and (self.shard_optimizer or bool(shards_in(self._module)))

    def _team(self, group: Any = None) -> Team | None:
        """None after a failure too: the other ranks may be anywhere, and waiting for them would hide the cause."""
        return None if self._has_failed else find_team(group)

    def _keep_in_step(self, team: Team, patches: Patches) -> Lockstep:
        books = internals.Logbooks(patches, self._trainer, team, self._after_batches)
        metrics = patches.enter_context(contextlib.closing(Metrics(self._trainer)))
        steps = Lockstep(team, self._module, self.root_device, books.log, metrics)
        internals.take_over_training(patches, self._trainer, steps, self._check_replicas)
        internals.take_over_evaluation(patches, self._trainer, steps)
        internals.take_over_sigterm(patches, self._trainer, self._on_sigterm)
        team.monitor.guarded, team.monitor.terminated_at = True, None
        return steps

    def _save_together(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._has_failed:
            self._check_shards()
            with whole_tables_only_if(self.is_global_zero):  # callbacks call state_dict too
                return save(*args, **kwargs)
        self._announce(sys.exc_info()[1])  # callbacks save before on_exception is called, and that may take long
        if self._is_split:
            return rank_zero_warn("No checkpoint is written: it needs every rank's share, and a rank has failed.")
        save(*args, **kwargs)
        return None if self._steps is None else self._steps.team.monitor.outlive_rank_zero()

    def _after_batches(self) -> None:
        if self._trainer.training and isinstance(self.model, DistributedDataParallel):
            self._share_buffers()
            self.model._name_unused()

    def _share_buffers(self) -> None:
        if self.broadcast_buffers and isinstance(self.model, DistributedDataParallel):
            self.model._sync_buffers()

    def _discover_metrics(self) -> None:
        if self._steps is not None:
            self._steps.metrics.discover()

    def _check_shards(self) -> None:
        if self._shards is not None:
            self._shards.check_replicas()

    def _check_replicas(self) -> None:
        every = self.check_replicas_every_n_steps
        if every and self._steps is not None and self._steps.is_due(self._trainer.global_step, every):
            check_identical(self._steps.team, Inventory(self._module).parameters)

    def _on_sigterm(self, number: int) -> None:
        if self._steps is not None and self._steps.team.monitor.terminated_at is None:
            self._steps.team.monitor.terminated_at = time.monotonic()
            if self.launcher is not None:
                self.launcher.kill(number)

    def _announce(self, exception: BaseException | None) -> None:
        if self._steps is not None and exception is not None and not self._trainer.received_sigterm:
            self._steps.team.monitor.announce(processes.describe_failure(self.global_rank, exception))


class _LayerSync(LayerSync):
    def apply(self, model: nn.Module) -> nn.Module:
        synchronize_batch_norm(model)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        restore_batch_norm(model)
        return model
