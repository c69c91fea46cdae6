"""Keeps the ranks' steps in line when some have no batch, or give no loss."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddpx.comm.collectives import all_reduce, copy_from
from lightning_ddpx.comm.gather import collectives_behind
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sync.batchnorm import SyncBatchNorm, keeping_statistics
from lightning_ddpx.sync.wrapper import DistributedDataParallel
from lightning_ddpx.trainer.logs import SyncedLog
from lightning_ddpx.trainer.metrics import Metrics

logger = logging.getLogger("lightning_ddpx")


class Lockstep:
    """One run of a Trainer on one rank."""

    def __init__(self, team: Team, module: nn.Module, device: torch.device, log: SyncedLog, metrics: Metrics) -> None:
        self.team, self.log, self.metrics = team, log, metrics
        self.wrapper: DistributedDataParallel | None = None
        self.gave_loss = True  # whether this rank's last training step returned one
        self.has_gradients = False  # whether any rank has given a loss since the last optimizer step
        self._module, self._device = module, device
        self._filler = contextlib.ExitStack()
        self._givers = list(range(team.size))
        self._last_step = 0
        self._loss_missing = False

    def start_training_batch(self, active: list[int]) -> None:
        self.log.next_step()
        self.team.is_filler = self.team.rank not in active
        self._weigh(active)
        if self.team.is_filler:
            self._filler.enter_context(self.metrics.keeping())

    def end_training_batch(self) -> None:
        self._filler.close()
        self.team.is_filler = self.team.standing_by = False
        self._weigh(range(self.team.size))

    @contextlib.contextmanager
    def optimization(self) -> Iterator[None]:
        """Around forward, backward and the optimizer's step."""
        with self._as_filler() if self.team.is_filler else contextlib.nullcontext():
            yield
        if self._loss_missing:  # under accumulation no sync would hold such a rank until the others' backward is over
            self.team.exchange("the end of backward")
        self.team.standing_by = self._loss_missing = False

    def manual_step(self, step: Callable[[], Any]) -> Any:
        self.log.in_step = True
        output = step()
        self.end_step("the end of training_step")
        self._follow_buffers(self._givers)
        return output

    def automatic_step(self, step: Callable[[], Tensor | None]) -> Tensor | None:
        """Run `step`, and return what this rank must backpropagate: None only if that holds for all ranks."""
        team = self.team
        tape: dict[int, Tensor] = {}
        self.log.in_step, team.tape, team.standing_by = True, tape, False
        try:
            loss = step()
        finally:
            team.tape = None
        self.gave_loss = loss is not None
        # A rank without a loss may have left early. It follows the others through the rest of their step.
        team.standing_by = loss is None
        reports = self.end_step("the end of training_step", (loss is not None, team.is_filler))
        givers = [rank for rank, (gave, is_filler) in enumerate(reports) if gave and not is_filler]
        self._weigh(givers)
        self._follow_buffers(givers)
        if not givers:
            team.standing_by = False
            assert self.wrapper is not None
            return self._zero() if self.has_gradients and self.wrapper._syncing else None
        self.has_gradients = True
        if all(gave for gave, _ in reports):
            return loss

        self._loss_missing = True
        # The others' losses may depend on this rank's rows, and only this rank can take that gradient further.
        needed = team.exchange("a step with no loss on some ranks", set() if loss is None else collectives_behind(loss))
        statistics = [layer for layer in self._module.modules() if isinstance(layer, SyncBatchNorm)]
        copy_from(team, givers[0], [buffer for layer in statistics for buffer in layer.buffers(recurse=False)])
        if loss is not None:
            return loss
        return sum((zero for number, zero in tape.items() if number in needed[givers[0]]), self._zero())

    def run_closure(self, closure: Callable[[], Any], optimizer: Optimizer) -> Any:
        """If no rank gave a loss, even zeroed gradients must go, or momentum and weight decay would still act."""
        loss = closure()
        if not self.has_gradients:
            optimizer.zero_grad(set_to_none=True)
        self.has_gradients = False
        return loss

    def mean_loss(self, closure: Callable[[], Any]) -> Any:
        """For an optimizer whose step depends on the loss, which must then be the same on every rank."""
        if (loss := closure()) is None:
            return None
        total, _ = all_reduce(self.team, torch.as_tensor(loss, dtype=torch.float64, device=self._device).detach())
        return total / len(self._givers)

    def is_due(self, step: int, every: int) -> bool:
        due, self._last_step = step // every != self._last_step // every, step
        return due

    def end_step(self, call: str, facts: Any = None) -> list[Any]:
        self.log.in_step = False
        reports = self.team.exchange(call, (facts, self.log.message()))
        self.log.receive([message for _, message in reports])
        return [facts for facts, _ in reports]

    @contextlib.contextmanager
    def _as_filler(self) -> Iterator[None]:
        try:
            with keeping_statistics(self._module):
                yield
        except (IndexError, ValueError):
            logger.error(
                f"Rank {self.team.rank} had run out of batches, and failed on a borrowed one. Its rows are left out of "
                "gathers, so find a rank's rows with local_rows, and not from its number."
            )
            raise

    def _weigh(self, givers: Sequence[int]) -> None:
        """The wrapper divides by the number of all ranks, and the mean is over those that gave a loss."""
        self._givers, self.team.givers = list(givers), len(givers) or self.team.size
        if self.wrapper is not None:
            self.wrapper._weigh(0.0 if self.team.is_filler else self.team.size / self.team.givers)

    def _follow_buffers(self, givers: list[int]) -> None:
        if self.wrapper is not None and givers and self.wrapper._buffer_source != givers[0]:
            self.wrapper._buffer_source = givers[0]

    def _zero(self) -> Tensor:
        return torch.zeros((), device=self._device, requires_grad=True) + 0
