"""The Lightning strategy."""

import contextlib
import signal
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_ddpx.comm.groups import (
    ALONE,
    check_backend,
    close_destroyed_teams,
    find_team,
    renew_aborted_group,
    world_team,
)
from lightning_ddpx.comm.rendezvous import EarlySigterm
from lightning_ddpx.comm.team import Solo, Team
from lightning_ddpx.data.lengths import agree_on_length
from lightning_ddpx.run import collectives, options, processes, startup
from lightning_ddpx.run.evenness import TRAINING, Evenness, Need
from lightning_ddpx.run.scope import Scope
from lightning_ddpx.run.workers import shielding_workers
from lightning_ddpx.sharding.assembly import whole_tables_only_if
from lightning_ddpx.sharding.embedding import shards_in
from lightning_ddpx.sharding.state import whole_state
from lightning_ddpx.sync.wrapper import DistributedDataParallel, replica_of
from lightning_ddpx.trainer import checkpoints, runs
from lightning_ddpx.trainer.arguments import StrategyArguments
from lightning_ddpx.trainer.bookmarks import add_bookmark
from lightning_ddpx.trainer.packages import sigterm_class
from lightning_ddpx.trainer.private.compat import running_trainer_of, trainer_of
from lightning_ddpx.trainer.private.for_lightning import StrategyBase
from lightning_ddpx.trainer.private.signals import sigterm_exit
from lightning_ddpx.trainer.private.versions import loading_options, loads_weights_only

_ALONE_AFTER_FAILURE = (
    "The run has failed, so until it has ended, a reduce or gather on rank {rank} gives only that rank's own values."
)


class StrategyHooks(StrategyArguments):
    """Data-parallel training in which N ranks train and score what one process would.

    Args:
        backend: "shm", "gloo" or "nccl". "auto" is nccl on CUDA, shm for CPU ranks of one host, and otherwise gloo.
        bucket_size_mb: The most gradient, in MiB, that travels together.
        broadcast_buffers: Whether all ranks get rank 0's buffers before each training step and before validation.
        grad_sync: "overlapped", "synchronous", or "no_sync", under which replicas drift apart. "auto" is the faster
            of the first two for the backend.
        shard_optimizer: Whether each rank steps, and keeps the optimizer's state of, only its share of the parameters.
        timeout: How long a rank waits for the others before the job ends, in seconds or as a timedelta.
        check_replicas_every_n_steps: How often to check that parameters are the same on all ranks. With 0 they are
            checked only at the end of a fit, and with None never.
        uneven: For steps in which the ranks' batches differ. "exact" never pads, "pad" deals and pads as `ddp` does,
            and "auto" pads only for code that counts on even ranks.
        grace_period: How long the ranks get to stop after SIGTERM, in seconds or as a timedelta. Saving does not count.

    The other arguments are those of `DDPStrategy` and of torch's wrapper.
    """

    strategy_name = "ddpx"

    _need_in_training = Need.NOTHING  # in the last fit

    def validate_devices(self) -> None:
        """Raise if the backend does not fit the Trainer's devices. Works before any rank has started."""
        check_backend(self.backend, self.root_device)

    # Starting and ending a run

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        if self.parallel_devices:  # the Trainer calls this while it is built
            check_backend(self.backend, self.parallel_devices[0])

    def setup_distributed(self) -> None:
        renew_aborted_group()
        close_destroyed_teams()
        self.set_world_ranks()
        if self.world_size > 1 and not dist.is_initialized():
            self._meet()
        super().setup_distributed()

    def setup_environment(self) -> None:
        super().setup_environment()
        processes.forgive_ranks()
        team, trainer = self._ranks, running_trainer_of(self.lightning_module)
        if trainer is None or (self._runs and self._runs[-1].task == trainer.state.fn):  # called by hand, to connect
            team.prepare(self.backend)
            team.set_defaults(self.backend, self.timeout)
        else:
            run = runs.Run(trainer, team)
            self._runs.append(run)
            run.handle_signals()
            run.open(self.backend, self.timeout, self.uneven, self.grace_period)
            if run.task != TrainerFn.FITTING:
                run.evenness.recall({TRAINING: self._need_in_training})
            run.compare_settings(options.common_to_ranks(self) | self._hook_settings)
            run.take_over(self.shard_optimizer)
            run.enter_context(shielding_workers(self.requeue_signal))
        self.resolved_backend = team.transport(self.root_device, self.backend).name

    def setup(self, trainer: Trainer) -> None:
        self.use_layer_sync(runs.BatchNormSync())
        self._scope.metrics.take_over_syncs()
        runs.compare_models_unless_fitting(self._scope.team, trainer)
        with runs.sparing_tables(self._module, everything=self.world_size == 1), checkpoints.sparing_table_state(self):
            super().setup(trainer)
        if self._runs and isinstance(self.model, DistributedDataParallel):
            check_every = partial(options.interval_of_checks, self)
            self._runs[-1].start_fit(replica_of(self.model), self.shard_optimizer, check_every)

    def configure_ddp(self) -> None:
        self.model = wrapper = options.wrap(self._module, self)
        hook, state, hook_wrapper = self._comm_hook
        if hook is not None:
            wrapper.register_comm_hook(state, hook_wrapper(hook) if hook_wrapper else hook)
        rank_zero_info(f"ddpx: {wrapper.extra_repr()}")

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, sigterm_class(self)) and exception.code is None:  # a shell would take it for success
            exception.code = 128 + signal.SIGTERM
        if self._runs and not self._runs[-1].trainer.received_sigterm:
            self._scope.evenness.explain(exception)
            self._scope.announce(exception)
        processes.end_ranks(self.ranks_launched_here())

    def teardown(self) -> None:
        if self._runs:
            self._need_in_training = self._evenness.need(TRAINING)
            self._runs[-1].end()
            self._runs.pop()
        if isinstance(self.model, DistributedDataParallel):
            self.model.close()
            self.model = self.lightning_module
        super().teardown()
        if self._runs:
            self.model = self._runs[-1].model

    # Steps

    def process_dataloader(self, dataloader: object) -> object:
        return agree_on_length(self._scope.team, dataloader)

    def on_train_start(self) -> None:
        self._scope.metrics.take_over_syncs()
        if self._runs:
            self._runs[-1].start_training()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._attend_to_signals_alone()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        with self._scope.evenness.users_step():
            return step() if self._module.automatic_optimization else self._scope.lockstep.manual_step(step)

    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return self.model.no_sync() if isinstance(self.model, DistributedDataParallel) else contextlib.nullcontext()

    def pre_backward(self, closure_loss: Tensor) -> None:
        self._scope.shards.before_backward(closure_loss)
        self._scope.replica.before_backward(closure_loss)

    def post_backward(self, closure_loss: Tensor) -> None:
        self._scope.shards.after_backward()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        self._scope.shards.adopt(optimizer)  # a callback may have replaced the optimizers
        closure = self._scope.lockstep.closure_for(optimizer, closure, self._module.automatic_optimization)
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def on_train_end(self) -> None:
        self._scope.shards.check_replicas()

    def on_validation_start(self) -> None:
        self._scope.metrics.take_over_syncs()
        self._scope.replica.share_buffers()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._attend_to_signals_alone()
        with self._scope.evenness.users_step(), self.block_backward_sync():  # a step may switch gradients back on
            return super().validation_step(*args, **kwargs)

    def on_test_start(self) -> None:
        self._scope.metrics.take_over_syncs()

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._scope.evenness.users_step():
            return super().test_step(*args, **kwargs)

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with whole_tables_only_if(self.is_global_zero):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        team = self._team()
        if team.size > 1 and self._is_split:
            return whole_state(team, optimizer, shards_in(self._module), self.shard_optimizer)
        return super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._runs and self._runs[-1].would_lose_training:
            rank_zero_warn("No checkpoint is written: this Trainer has neither trained nor restored a fit.")
            return
        if (trainer := trainer_of(self.lightning_module)) is not None:
            add_bookmark(trainer, checkpoint, is_together=self._team() is not ALONE)
        if not checkpoints.can_replace(self.checkpoint_io, filepath, storage_options):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif self.is_global_zero:
            checkpoints.replace(checkpoint, filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        has_tables = self.lightning_module is not None and shards_in(self._module)
        if has_tables and checkpoints.is_plain(self.checkpoint_io):
            mapped = checkpoints.map_checkpoint(checkpoint_path, loads_weights_only(self, weights_only))
            if mapped is not None:
                return mapped
        return super().load_checkpoint(checkpoint_path, **loading_options(self, weights_only))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        whole = checkpoint["optimizer_states"]
        states = checkpoints.own_states(whole, self.optimizers, self._module, self._scope.shards)
        for optimizer, state in zip(self.optimizers, states, strict=False):
            checkpoints.load_state(optimizer, state, self)

    # Collectives

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        # A script that saves after it has caught an error must not wait for ranks that may be gone.
        if not (name == "Trainer.save_checkpoint" and self._was_interrupted and not self._is_split):
            collectives.barrier(self._team())

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return collectives.broadcast(self._team(), obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return collectives.reduce(self._team(group, for_values=True), tensor, reduce_op, self._evenness)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return collectives.decide(self._team(), decision, unanimous=all)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return collectives.all_gather(self._team(group, for_values=True), tensor, sync_grads, self._evenness)

    @cached_property
    def _runs(self) -> list[runs.Run]:
        """More than one if a hook has started this Trainer again."""
        return []

    @property
    def _module(self) -> Any:
        return self.lightning_module

    @property
    def _scope(self) -> Scope:
        return self._runs[-1] if self._runs else Scope()

    @property
    def _evenness(self) -> Evenness:
        return self._runs[-1].evenness if self._runs else Evenness.of_last_run()

    @property
    def _ranks(self) -> Team:
        return world_team() if self.world_size > 1 else Solo()  # an earlier Trainer may have left a group

    @property
    def _is_split(self) -> bool:
        return checkpoints.is_split(self._module, self.shard_optimizer)

    @property
    def _was_interrupted(self) -> bool:
        trainer = trainer_of(self.lightning_module)
        return trainer is not None and trainer.interrupted

    def _meet(self) -> None:
        try:
            startup.meet(self)
        except BaseException as error:
            self.withhold_checkpoints(running_trainer_of(self.lightning_module))
            if isinstance(error, EarlySigterm):
                raise sigterm_exit(self) from None
            raise

    def _attend_to_signals_alone(self) -> None:
        if self._runs:
            self._runs[-1].attend_to_signals_alone()

    def _team(self, group: Any = None, for_values: bool = False) -> Team:
        """While a failed run winds up, the other ranks may be anywhere, and waiting for them would hide the cause."""
        if self._runs and self._runs[-1].has_failed:
            if for_values and self.world_size > 1:
                warnings.warn(_ALONE_AFTER_FAILURE.format(rank=self.global_rank), stacklevel=3)
            return ALONE
        return self._ranks if group is None else find_team(group)


class DDPXStrategy(StrategyHooks, StrategyBase):
    __doc__ = StrategyHooks.__doc__
