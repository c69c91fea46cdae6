"""Ties one run of a Trainer to a `Scope`."""

import contextlib
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from torch.optim import Optimizer

from lightning_ddpx._torch import IGNORED_BY_DDP, UNSCALE_METHOD
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run.monitors import stepping_together
from lightning_ddpx.run.patches import assigned, wrapped
from lightning_ddpx.run.scope import Scope
from lightning_ddpx.run.shards import share_overflow
from lightning_ddpx.sharding.clipping import clip_by_value
from lightning_ddpx.sync.batchnorm import restore_batch_norm, synchronize_batch_norm
from lightning_ddpx.sync.comparing import check_same_settings, check_same_tensors
from lightning_ddpx.sync.inventory import Inventory, shard_tables, sharded_names
from lightning_ddpx.sync.notices import warn_of_strays
from lightning_ddpx.sync.replica import Replica
from lightning_ddpx.trainer.bookmarks import is_restored, keeping_bookmark, note_end
from lightning_ddpx.trainer.checkpoints import save_together
from lightning_ddpx.trainer.packages import PREFIXES
from lightning_ddpx.trainer.private.books import Books
from lightning_ddpx.trainer.private.compat import after_gradient_hooks
from lightning_ddpx.trainer.private.evaluation import extend_evaluation
from lightning_ddpx.trainer.private.loaders import extend_loaders, shares_out_loaders
from lightning_ddpx.trainer.private.results import extend_logging
from lightning_ddpx.trainer.private.signals import handling_signals, mark_terminated, stopping_for_sigterm
from lightning_ddpx.trainer.private.training import extend_optimization, extend_training
from lightning_ddpx.trainer.private.versions import keeping_out_of_compiler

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
    "lr_scheduler_step",
    "on_train_batch_end",
)
# Likewise, of a subclass of the strategy or of a precision plugin.
_PLUGINS_SEEING_GRADIENTS = (
    "pre_backward",
    "backward",
    "post_backward",
    "optimizer_step",
    "clip_gradients",
    "clip_grad_by_norm",
    "clip_grad_by_value",
)


class Run(Scope):
    """A scope that knows its Trainer."""

    def __init__(self, trainer: Trainer, team: Team) -> None:
        self.trainer, self.task = trainer, trainer.state.fn
        self.model: nn.Module | None = trainer.model  # wrapped, once a fit has started
        self._books = Books(trainer, team)
        super().__init__(team, trainer.strategy.root_device, self._books.write, self._hook_owners)

    @property
    def has_failed(self) -> bool:
        """SIGTERM is no failure: it stops all ranks at the same batch."""
        return self.trainer.interrupted and not self.trainer.received_sigterm

    @property
    def would_lose_training(self) -> bool:
        """Whether a rescue checkpoint would have no training in it, and yet be the one that the next start resumes."""
        trainer = self.trainer
        if self.task == TrainerFn.FITTING:
            return trainer.interrupted and not is_restored(trainer)
        return (self.signals.is_stopping or self.signals.is_requeuing) and trainer.global_step == 0

    def handle_signals(self) -> None:
        self.enter_context(handling_signals(self, self.trainer))

    def attend_to_signals_alone(self) -> None:
        """One process has no votes. Lightning's loop stops it after a training batch, but not in an evaluation."""
        if self.team.size == 1 and self.signals.is_pending:
            with stopping_for_sigterm(self.trainer):
                self.signals.act([self.signals.vote()])

    def compare_settings(self, strategys: dict[str, Any]) -> None:
        """With the Trainer's own that would change gradients or shares in silence."""
        trainer = self.trainer
        settings = strategys | {"precision": trainer.precision, "use_distributed_sampler": shares_out_loaders(trainer)}
        if self.task == TrainerFn.FITTING:
            names = "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"
            settings |= {name: getattr(trainer, name) for name in names}
        check_same_settings(self.team, settings, "settings")

    def take_over(self, shard_optimizer: bool) -> None:
        """Before the module's `setup`."""
        trainer = self.trainer
        if trainer.precision_plugin.precision == "64-true":  # or a checkpoint's weights would pass through float32
            trainer.precision_plugin.convert_module(trainer.lightning_module)
        extend_loaders(self, trainer)
        extend_optimization(self, trainer)
        if self.task == TrainerFn.FITTING:  # below the loops that vote, since they take up where it has put the loaders
            bookmark = keeping_bookmark(
                trainer, self.team, self.evenness, lambda: self.replica.buffers_source, lambda: self.replica.reducer
            )
            marks = self.enter_context(bookmark)
            self.signals.has_gradients = lambda: marks.has_gradients
            self.signals.has_other_weights = marks.has_swapped_weights
        if self.team.size == 1:
            for book in self._books.all:  # with more ranks, our own `log` is left alone by the compiler
                self.enter_context(keeping_out_of_compiler(book))
            return
        extend_training(self, trainer, after_step=lambda: self.replicas.after_step(trainer.global_step))
        extend_evaluation(self, trainer)
        extend_logging(self, trainer, self._books)
        self.enter_context(wrapped(trainer, "save_checkpoint", partial(save_together, self, shard_optimizer)))
        shard_tables(trainer.lightning_module)  # before callbacks copy the model

    def start_fit(self, replica: Replica, shard_optimizer: bool, check_every: Callable[[], int | None]) -> None:
        """Once the optimizers exist."""
        trainer, plugin = self.trainer, self.trainer.precision_plugin
        scaler = getattr(plugin, "scaler", None)
        self.model = trainer.model
        self.train(replica, lambda: trainer.optimizers, check_every)
        if replica.has_peers and self.team.rank == 0:
            warn_of_strays(replica.module, trainer.optimizers)
        observer = self._find_observer()
        if observer and shard_optimizer and replica.has_peers:
            rank_zero_info(f"ddpx: {observer} may read gradients, so every rank gets all, and a step sends more.")
        splitting = self.shards.splitting(shard_optimizer, bool(observer), scaler is not None, self._hook_owners())
        self.enter_context(splitting)
        self.enter_context(wrapped(plugin, "clip_grad_by_norm", self._clip_by_norm))
        self.enter_context(wrapped(plugin, "clip_grad_by_value", self._clip_by_value))
        if self.shards.tables:
            self.enter_context(after_gradient_hooks(plugin, self._check_gradients))
            if scaler is not None:
                self.enter_context(wrapped(scaler, UNSCALE_METHOD, self._unscale))

    def start_training(self) -> None:
        """Once a checkpoint has been loaded, and the first hooks have run."""
        trainer = self.trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.replica.refuse_steps_in_backward()
        self.replicas.check_optimizers(trainer.optimizers, schedulers)
        if self.replica.reducer is not None:
            held = [value for owner in self._hook_owners() for value in vars(owner).values()]
            self.enter_context(stepping_together([*schedulers, *held]))

    def end(self) -> None:
        """It raises for a SIGTERM that no vote has told of yet, and is called again once the callbacks have saved."""
        trainer = self.trainer
        if not trainer.interrupted:
            with stopping_for_sigterm(trainer):
                self.await_others()
        elif trainer.received_sigterm:
            self._wind_up_after_sigterm()
        if self.task == TrainerFn.FITTING:
            note_end(trainer, is_together=not trainer.interrupted)
        if trainer.interrupted:
            self.abandon()
        else:
            self.finish()

    def _wind_up_after_sigterm(self) -> None:
        if isinstance(self.outer, Run):  # it stops that run too, and is no failure
            self.outer.signals.stop()
            mark_terminated(self.outer.trainer)
        self.signals.stop()
        with contextlib.suppress(RankError):  # a launcher kills every rank as soon as one has exited
            self.await_others()

    def _hook_owners(self) -> list[object]:
        return [self.trainer.lightning_module, *self.trainer.callbacks]  # type: ignore[attr-defined]

    def _find_observer(self) -> str | None:
        """The user's code that runs while gradients exist."""
        trainer = self.trainer
        if not trainer.lightning_module.automatic_optimization:
            return "manual optimization"
        plugins = trainer.strategy, trainer.precision_plugin
        hooks = [*product(self._hook_owners(), _SEEING_GRADIENTS), *product(plugins, _PLUGINS_SEEING_GRADIENTS)]
        return next((f"{type(owner).__name__}.{name}" for owner, name in hooks if _is_users(owner, name)), None)

    def _clip_by_norm(self, original: Callable, optimizer: Optimizer, max_norm: float) -> None:
        parameters = list(self.trainer.precision_plugin.main_params(optimizer))
        if not self.shards.clip_by_norm(parameters, max_norm):
            original(optimizer, max_norm)

    def _clip_by_value(self, _: Callable, optimizer: Optimizer, limit: float) -> None:
        clip_by_value(self.trainer.precision_plugin.main_params(optimizer), limit)

    def _check_gradients(self, optimizer: Optimizer) -> None:
        self.shards.check_gradients(self.trainer.precision_plugin.main_params(optimizer))

    def _unscale(self, original: Callable, *args: Any) -> Any:
        flags = original(*args)
        share_overflow(self.team, self.device, flags)
        return flags


class BatchNormSync(LayerSync):
    """It restores only what it has converted, since an outer run may be using the same layers."""

    def __init__(self) -> None:
        self._converted: list[nn.Module] = []

    def apply(self, model: nn.Module) -> nn.Module:
        self._converted += synchronize_batch_norm(model)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        while self._converted:
            restore_batch_norm(self._converted.pop())
        return model


def compare_models_unless_fitting(team: Team, trainer: Trainer) -> None:
    """In a fit, the wrapper does it."""
    if team.size > 1 and trainer.state.fn != TrainerFn.FITTING:
        inventory = Inventory(trainer.lightning_module)
        check_same_tensors(team, inventory.parameters | inventory.buffers(), "parameters and buffers")


def sparing_tables(module: nn.Module, everything: bool) -> contextlib.AbstractContextManager[None]:
    """Before evaluation, Lightning copies rank 0's state over all that is not named here."""
    spared = [*dict(module.named_parameters()), *dict(module.named_buffers())] if everything else sharded_names(module)
    return assigned(module, IGNORED_BY_DDP, [*getattr(module, IGNORED_BY_DDP, ()), *spared])


def _is_users(owner: object, hook: str) -> bool:
    home = getattr(getattr(owner, hook, None), "__module__", "lightning.") or ""
    return hook in vars(owner) or not home.startswith((*PREFIXES, "lightning_ddpx."))
