"""What a Trainer's run needs when tables, or the optimizers' state, are split between the ranks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_ddpx.comm.collectives import all_reduce
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sharding.clipping import clip_by_norm, clip_by_value
from lightning_ddpx.sharding.embedding import check_only_looked_up, shards_in
from lightning_ddpx.sharding.optimizer import ShardedOptimizers, rejoin
from lightning_ddpx.sharding.separable import is_torchs
from lightning_ddpx.sharding.state import move_state, own_state
from lightning_ddpx.sync.replicas import Inventory, check_identical, checksums, sharded_names
from lightning_ddpx.sync.wrapper import DistributedDataParallel
from lightning_ddpx.trainer import internals
from lightning_ddpx.trainer.patches import Patches

# The hooks that run while gradients exist, or that decide when they are cleared.
_SEEING_GRADIENTS = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "clip_gradients",
    "optimizer_step",
    "optimizer_zero_grad",
    "on_before_zero_grad",
    "on_train_batch_end",
)
_SUSPECT = "The optimizer may need every parameter or every row, so try without shard_optimizer or DistEmbedding."


class Shards:
    """Made once the optimizers exist, for the length of one fit."""

    def __init__(
        self, patches: Patches, trainer: Trainer, team: Team | None, wrapper: DistributedDataParallel, sharded: bool
    ) -> None:
        self._team, self._wrapper, self._trainer = team, wrapper, trainer
        self._tables = shards_in(wrapper.module)
        self._optimizers: ShardedOptimizers | None = None
        self._owners_only = self._graph_checked = False
        plugin = trainer.precision_plugin
        patches.wrap(plugin, "clip_grad_by_norm", self._clip_by_norm)
        patches.wrap(plugin, "clip_grad_by_value", lambda _, one, limit: clip_by_value(plugin.main_params(one), limit))
        self.keep_state_with_rows()
        if team is None:
            return
        for optimizer in trainer.optimizers:
            rejoin(team, optimizer, self._tables)
        if not (sharded or self._tables):
            return
        observed = any(team.exchange("setting up sharding", _may_see_gradients(trainer)))
        scaler = getattr(plugin, "scaler", None)
        if self._tables and scaler is not None:
            internals.after_overflow_check(patches, scaler, self._share_overflow)
        if self._tables and observed and wrapper._engine is not None:
            internals.after_gradient_hooks(patches, plugin, self._check_gradients)
        if sharded:
            self._optimizers = patches.enter_context(contextlib.closing(ShardedOptimizers(team, self._tables)))
            self._owners_only = wrapper.backend == "shm" and not observed and scaler is None
        for optimizer in trainer.optimizers:
            self.adopt(optimizer)

    def adopt(self, optimizer: Optimizer) -> None:
        """Also before each step, since a callback may have replaced the optimizers."""
        if self._optimizers is not None:
            self._optimizers.adopt(optimizer)

    def check_replicas(self) -> None:
        """A trial cannot prove that an optimizer from outside torch can be split. Replicas that differ disprove it."""
        is_split = self._wrapper._engine is not None and (self._tables or self._optimizers is not None)
        if self._team is not None and is_split and not all(map(is_torchs, self._trainer.optimizers)):
            check_identical(self._team, Inventory(self._wrapper.module).parameters, _SUSPECT)

    def before_backward(self, loss: Tensor) -> None:
        """If no user code can look at the gradients, each is averaged for its owner alone."""
        if self._tables and not self._graph_checked:
            self._graph_checked = True
            check_only_looked_up(loss, self._tables)
        if self._owners_only and self._optimizers is not None and self._wrapper._engine is not None:
            self._optimizers.foreign(self._trainer.optimizers[0])
            self._wrapper._engine.owners = self._optimizers.owners

    def after_backward(self) -> None:
        if self._owners_only and self._optimizers is not None and self._wrapper._engine is not None:
            self._wrapper._engine.owners = None
            for parameter in self._optimizers.foreign(self._trainer.optimizers[0]) if self._wrapper._syncing else ():
                parameter.grad = None

    def own_states(self, states: Sequence[dict]) -> Sequence[dict]:
        if not self._tables and self._optimizers is None:
            return states
        pairs = zip(self._trainer.optimizers, states, strict=False)
        return [own_state(state, optimizer, self._tables, self._foreign(optimizer)) for optimizer, state in pairs]

    def keep_state_with_rows(self) -> None:
        """Lightning moves all state to the model's device, and a table may be elsewhere."""
        for optimizer in self._trainer.optimizers:
            for parameter in optimizer.state:
                if isinstance(parameter, Tensor) and parameter.device != self._trainer.strategy.root_device:
                    move_state(optimizer, parameter, parameter.device)

    def _foreign(self, optimizer: Optimizer) -> set[int]:
        return set() if self._optimizers is None else set(map(id, self._optimizers.foreign(optimizer)))

    def _clip_by_norm(self, original: Callable, optimizer: Optimizer, max_norm: float) -> None:
        parameters = list(self._trainer.precision_plugin.main_params(optimizer))
        split = {*self._tables, *(self._optimizers.owners if self._optimizers and self._owners_only else ())}
        if split or any(one.grad is not None and one.grad.is_sparse for one in parameters):
            clip_by_norm(self._team if split else None, parameters, split, max_norm)
        else:
            original(optimizer, max_norm)

    def _share_overflow(self, flags: Mapping[torch.device, Tensor]) -> None:
        assert self._team is not None
        if flags:
            mine = sum(flag.to(self._trainer.strategy.root_device) for flag in flags.values())
            with self._team.counting_everyone():
                anyones, _ = all_reduce(self._team, mine, "max")  # type: ignore[arg-type]
            for flag in flags.values():
                flag.copy_(anyones)

    def _check_gradients(self, optimizer: Optimizer) -> None:
        """A norm over one rank's rows scales every gradient differently on each rank, so a few of them show it."""
        assert self._team is not None
        parameters = self._trainer.precision_plugin.main_params(optimizer)
        gradients = [one.grad for one in parameters if id(one) not in self._tables and one.grad is not None]
        sample = sorted((one for one in gradients if not one.is_sparse), key=Tensor.numel)[:8]
        first, *others = self._team.exchange("the check of gradients", checksums(sample))
        if rank := next((rank for rank, other in enumerate(others, start=1) if other != first), None):
            raise RankError(
                f"After the hooks, the gradients on rank {rank} differ from rank 0's. A rank holds only some rows of a "
                "DistEmbedding, so clip with self.clip_gradients or lightning_ddpx.functional.clip_grad_norm."
            )


@contextlib.contextmanager
def sparing_tables(module: nn.Module, everything: bool) -> Iterator[None]:
    """Before evaluation, Lightning copies rank 0's state over all that is not named here."""
    name = "_ddp_params_and_buffers_to_ignore"
    before = vars(module).get(name)
    spared = [*dict(module.named_parameters()), *dict(module.named_buffers())] if everything else sharded_names(module)
    vars(module)[name] = [*getattr(module, name, ()), *spared]
    try:
        yield
    finally:
        vars(module).pop(name) if before is None else vars(module).update({name: before})


def map_checkpoint(path: Any, weights_only: bool | None) -> dict[str, Any] | None:
    """A local checkpoint whose large tensors are read on demand, so that a rank reads only its own rows."""
    if not Path(path).is_file():
        return None
    checkpoint = torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
    for key in checkpoint.keys() & {"loops", "callbacks", "lr_schedulers"}:  # these are kept, not copied from
        checkpoint[key] = tree_map_only(Tensor, Tensor.clone, checkpoint[key])
    return checkpoint


def _may_see_gradients(trainer: Trainer) -> bool:
    def is_users(owner: object, name: str) -> bool:
        home = getattr(getattr(owner, name, None), "__module__", "lightning.") or ""
        return name in vars(owner) or not home.startswith(("lightning.", "lightning_ddpx."))

    module = trainer.lightning_module
    owners = [module, *trainer.callbacks]  # type: ignore[attr-defined]
    return not module.automatic_optimization or any(is_users(one, name) for one in owners for name in _SEEING_GRADIENTS)
