"""What we read of, or do to, Lightning's objects outside its loops."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor
from torch.optim import Optimizer

from lightning_ddpx.run.patches import wrapped
from lightning_ddpx.trainer.packages import fabric_of, package_of


def move_optimizer(strategy: Any, optimizer: Optimizer) -> None:
    fabric_of(strategy).utilities.optimizer._optimizer_to_device(optimizer, strategy.root_device)


def trainer_of(module: Any) -> Trainer | None:
    package = package_of(module)
    trainer = module._trainer if isinstance(module, package.LightningModule) else None
    return trainer if isinstance(trainer, package.Trainer) else None


def running_trainer_of(module: object) -> Trainer | None:
    trainer = trainer_of(module)
    return trainer if trainer is not None and trainer.state.status == TrainerStatus.RUNNING else None


def is_running_alone(module: object) -> bool:
    """Whether a Trainer of one device is running the module. A process group may be left from an earlier Trainer."""
    trainer = running_trainer_of(module)
    return trainer is not None and trainer.world_size == 1


def show_now_and_then(trainer: Trainer, name: str, value: Tensor) -> None:
    """In the progress bar, as often as a logger reads values."""
    if trainer.fit_loop.total_batch_idx % (trainer.log_every_n_steps or 50) == 0:  # type: ignore[attr-defined]
        trainer._logger_connector._progress_bar_metrics[name] = value.item()


def after_gradient_hooks(plugin: Precision, action: Callable[[Optimizer], None]) -> contextlib.AbstractContextManager:
    """`action` runs between the clipping of gradients and the optimizer's step."""

    def after_closure(original: Any, module: LightningModule, optimizer: Optimizer) -> None:
        original(module, optimizer)
        action(optimizer)

    return wrapped(plugin, "_after_closure", after_closure)
