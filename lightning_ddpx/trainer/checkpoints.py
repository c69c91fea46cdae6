"""Saves and loads ordinary checkpoints, though each rank may hold only a share of them."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddpx._torch import tree_map_only
from lightning_ddpx.comm.watchdog.aborting import Abort
from lightning_ddpx.run.atomic import replacing
from lightning_ddpx.run.patches import wrapped
from lightning_ddpx.run.shards import Shards
from lightning_ddpx.sharding.assembly import whole_tables_only_if
from lightning_ddpx.sharding.embedding import shards_in
from lightning_ddpx.sharding.optimizer import mark_whole
from lightning_ddpx.sharding.state import State, move_state, own_state
from lightning_ddpx.sync.batchnorm import synchronized_statistics
from lightning_ddpx.trainer.packages import fabric_of
from lightning_ddpx.trainer.private.compat import move_optimizer

if TYPE_CHECKING:
    from lightning_ddpx.trainer.runs import Run


def is_split(module: nn.Module, shard_optimizer: bool) -> bool:
    """Whether a checkpoint of several ranks needs them all."""
    return shard_optimizer or bool(shards_in(module))


def save_together(run: "Run", shard_optimizer: bool, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Takes the place of `Trainer.save_checkpoint`."""
    if not run.has_failed:
        run.shards.check_replicas()
        try:
            with whole_tables_only_if(run.trainer.is_global_zero):  # callbacks call state_dict too
                save(*args, **kwargs)
        except Exception as failure:
            if run.trainer.interrupted:  # after SIGTERM. From `on_exception`, no error reaches the strategy
                run.announce(failure)
            raise
        return

    if (error := sys.exc_info()[1]) is not None:
        run.announce(error)  # callbacks save before the strategy hears of the error, and that may take long
    if is_split(run.trainer.lightning_module, shard_optimizer):
        rank_zero_warn("No checkpoint is written: it needs every rank's share, and a rank has failed.")
        return
    if run.team.abort is Abort.IN_AVERAGE:
        rank_zero_warn(
            "No checkpoint is written: NCCL was aborted while the last step's gradients were being averaged."
        )
        return
    if run.team.abort is not None and synchronized_statistics(run.trainer.lightning_module):
        rank_zero_warn("NCCL was aborted, so the last step may have damaged this checkpoint's batch norm statistics.")
    save(*args, **kwargs)
    run.outlive_rank_zero()


def is_plain(checkpoint_io: object) -> bool:
    return type(checkpoint_io) is fabric_of(checkpoint_io).plugins.TorchCheckpointIO


def can_replace(checkpoint_io: object, path: Any, storage_options: Any) -> bool:
    return is_plain(checkpoint_io) and storage_options is None and "://" not in str(path)


def replace(checkpoint: dict[str, Any], path: Any) -> None:
    """Lightning writes to the folder for temporary files, and copies from there if that is on another disk."""
    with replacing(Path(path).expanduser()) as file:
        torch.save(checkpoint, file)


def map_checkpoint(path: Any, weights_only: bool | None) -> dict[str, Any] | None:
    """A local checkpoint whose large tensors are read on demand, so that a rank reads only its own rows."""
    if not Path(path).is_file():
        return None
    checkpoint = torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
    for key in checkpoint.keys() & {"loops", "callbacks", "lr_schedulers"}:  # these are kept, not copied from
        checkpoint[key] = tree_map_only(Tensor, Tensor.clone, checkpoint[key])
    return checkpoint


def own_states(states: Sequence[State], optimizers: Sequence[Optimizer], module: Any, shards: Shards) -> list[State]:
    """This rank's part of each. Outside a sharded fit that is all but a table's other rows."""
    parts = []
    for state, optimizer in zip(states, optimizers, strict=False):
        mark_whole(optimizer)
        if is_split(module, shards.shards_optimizers):
            foreign = set(map(id, shards.foreign(optimizer)))
            state = own_state(state, optimizer, shards_in(module), foreign)
        parts.append(state)
    return parts


def load_state(optimizer: Optimizer, state: State, strategy: Any) -> None:
    optimizer.load_state_dict(state)
    with _hiding_state_elsewhere(optimizer, strategy.root_device):
        move_optimizer(strategy, optimizer)


@contextlib.contextmanager
def sparing_table_state(strategy: Strategy) -> Iterator[None]:
    """Around the strategy's `setup`, which makes the optimizers and then moves what state they have."""

    def set_up_and_hide(set_up: Callable[..., None], *args: Any) -> None:
        set_up(*args)
        for optimizer in strategy.optimizers:
            undo.enter_context(_hiding_state_elsewhere(optimizer, strategy.root_device))

    with contextlib.ExitStack() as undo, wrapped(strategy, "setup_optimizers", set_up_and_hide):
        yield


@contextlib.contextmanager
def _hiding_state_elsewhere(optimizer: Optimizer, model_device: torch.device) -> Iterator[None]:
    """Lightning moves all state to the model's device. A table may be elsewhere, because it does not fit there."""
    elsewhere = [one for one in optimizer.state if isinstance(one, Tensor) and one.device != model_device]
    hidden = {parameter: optimizer.state.pop(parameter) for parameter in elsewhere}
    try:
        yield
    finally:
        optimizer.state.update(hidden)
        for parameter in hidden:
            move_state(optimizer, parameter, parameter.device)
