"""Owns the state of a step in the user's own loop. Fabric has no hooks for one, so it begins with a fetch."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_ddpx.comm.reports import RankError, name_ranks
from lightning_ddpx.comm.step import StepState
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run.evenness import Evenness, Shape
from lightning_ddpx.sync.batchnorm import keeping_statistics
from lightning_ddpx.sync.replica import Replica

ALL_ROWS = slice(None)


class Counts(NamedTuple):
    """Running totals."""

    forwards: int = 0
    backwards: int = 0
    optimizer_steps: int = 0
    calls: int = 0


@dataclass(eq=False)
class Step:
    shape: Shape
    most_optimizer_steps: int  # that a step of its loop has taken
    is_first: bool
    own_rows: slice
    fillers: tuple[int, ...] = ()
    is_finished: bool = False
    at_start: Counts = field(default_factory=Counts)


class Steps:
    """Under Fabric, the only writer of what `team.step` returns. Loops nest, and the latest step counts.

    A script may hold an iterator for ever, and code that runs after a step cannot be told from the step's own. So a
    filler counts again, as ddp's padding does, at the first sign that its step is over.
    """

    def __init__(self, team: Team, evenness: Evenness) -> None:
        self.reads_own_rows = False
        self._team, self._evenness = team, evenness
        self._regular = self._state = StepState.regular(team.size)
        self._open: list[Step] = []
        # In order, with whether each has trained since its buffers were shared. A script may set up many in turn.
        self._replicas: weakref.WeakKeyDictionary[Replica, bool] = weakref.WeakKeyDictionary()
        self._forwards = self._backwards = self._optimizer_steps = self._own_calls = 0
        self._while_filling = contextlib.ExitStack()

    def leading(self) -> contextlib.AbstractContextManager[None]:
        return self._team.following(lambda: self._state)

    def follow(self, replica: Replica) -> None:
        self._replicas[replica] = False
        replica.on_backward = self._note_backward

    @property
    def replicas(self) -> list[Replica]:
        return list(self._replicas)

    @property
    def counts(self) -> Counts:
        calls = self._team.control.joint_calls - self._own_calls
        return Counts(self._forwards, self._backwards, self._optimizer_steps, calls)

    def own_rows(self) -> slice:
        self.reads_own_rows = True
        return self._open[-1].own_rows if self._open else ALL_ROWS

    @contextlib.contextmanager
    def taking(self, step: Step) -> Iterator[None]:
        """Involves no other rank."""
        step.at_start = self.counts
        if self._open and (earlier := self._open[-1]).at_start == step.at_start:  # batches of several loaders
            step.fillers = tuple(rank for rank in step.fillers if rank in earlier.fillers)
        elif self._open and self._has_trained(earlier):
            self._finish(earlier)
        self._open.append(step)
        self._publish()
        try:
            yield
        finally:
            self._finish(step)
            self._open.remove(step)
            self._publish()

    def before_forward(self, replica: Replica) -> None:
        """As under ddp, the first one of an evaluation gives all ranks one model to score."""
        if replica.module.training and torch.is_grad_enabled():
            self._replicas[replica] = True
        elif self._replicas[replica]:
            self._replicas[replica] = False
            if self._open and not replica.module.training and not self._awaits_backward(self._open[-1]):
                self._finish(self._open[-1])
            with self.own_calls():
                replica.share_buffers()
        self._forwards += 1

    def note_optimizer_step(self) -> None:
        self._optimizer_steps += 1
        for step in self._open:
            if 0 < step.most_optimizer_steps <= self._optimizer_steps - step.at_start.optimizer_steps:
                self._finish(step)

    @contextlib.contextmanager
    def own_calls(self) -> Iterator[None]:
        """Around collectives that say nothing of what the user's loop does."""
        before = self._team.control.joint_calls
        yield
        self._own_calls += self._team.control.joint_calls - before

    @contextlib.contextmanager
    def fabrics_collective(self, name: str, has_gradient: bool = False) -> Iterator[None]:
        """It may be given a running total, so every rank counts in it."""
        step = self._open[-1] if self._open else None
        may_reach_loss = step is not None and not self._has_trained(step)
        if step is not None and step.fillers and may_reach_loss:
            self._refuse_unless_for_a_log(name, step, has_gradient)
        before, self._state = self._state, self._regular
        try:
            with self._evenness.users_step(may_reach_loss):
                yield
        finally:
            self._state = before

    def _refuse_unless_for_a_log(self, name: str, step: Step, has_gradient: bool) -> None:
        """What the earlier steps have done without is no part of the loss."""
        if has_gradient or step.is_first or self._evenness.mode == "exact":
            raise RankError(
                f"{name} is called before the backward of a step with no batch for {name_ranks(step.fillers)}. Set "
                'DDPXStrategy(uneven="pad"), or use all_gather_with_grad and all_reduce_with_grad.'
            )

    def _note_backward(self) -> None:
        self._backwards += 1

    def _has_trained(self, step: Step) -> bool:
        return self._backwards != step.at_start.backwards

    def _awaits_backward(self, step: Step) -> bool:
        return self._forwards != step.at_start.forwards and not self._has_trained(step)

    def _finish(self, step: Step) -> None:
        """From now on its fillers count."""
        if self._has_trained(step) and not step.is_finished:
            source = next(rank for rank in range(self._team.size) if rank not in step.fillers)
            for replica in self.replicas:
                replica.take_buffers_from(source)
        step.fillers, step.is_finished = (), True
        self._publish()

    def _publish(self) -> None:
        fillers = self._open[-1].fillers if self._open else ()
        if self._open:
            self._evenness.begin_step(self._open[-1].shape)
        else:
            self._evenness.end_step()
        if fillers == self._state.fillers:
            return
        self._while_filling.close()
        self._state = self._regular.with_fillers(fillers, self._team.rank)
        self._team.step_has_changed()
        for replica in self.replicas if self._state.is_filler else ():
            self._while_filling.enter_context(keeping_statistics(replica.module))
