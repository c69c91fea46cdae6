"""Owns the state of a step in the user's own loop. Fabric has no hooks for one, so it begins with a fetch."""

import contextlib
import enum
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from lightning_ddpx.comm.step import StepState
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run.evenness import Evenness, Shape
from lightning_ddpx.sync.batchnorm import keeping_statistics
from lightning_ddpx.sync.replica import Replica

ALL_ROWS = slice(None)


class Habit(enum.Flag):
    """What the steps of a loop have done."""

    UNKNOWN = 0
    TRAINS = enum.auto()
    CALLS = enum.auto()  # a collective, and no backward
    QUIET = enum.auto()


@dataclass
class Step:
    shape: Shape
    fillers: tuple[int, ...] = ()
    own_rows: slice = field(default_factory=lambda: ALL_ROWS)
    gone: tuple[int, ...] = ()  # the ranks that have left the loop
    most_optimizer_steps: int = 0  # that a step of its loop has taken


@dataclass(frozen=True)
class Counts:
    """Running totals."""

    forwards: int
    backwards: int
    optimizer_steps: int
    calls: int

    def habit_since(self, before: "Counts") -> Habit:
        if self.backwards != before.backwards:
            return Habit.TRAINS
        return Habit.QUIET if self.calls == before.calls else Habit.CALLS


class Steps:
    """Under Fabric, the only writer of what `team.step` returns.

    Code that runs after a step cannot be told from the step's own. So a filler is left out no longer than it must be:
    until the step's last optimizer has stepped, or any loader is asked for a batch.
    """

    def __init__(self, team: Team, evenness: Evenness) -> None:
        self._team, self._evenness = team, evenness
        self._regular = self._state = StepState.regular(team.size)
        self.gone: tuple[int, ...] = ()  # of the latest step
        self._step: Step | None = None
        # In order, with whether each has trained since its buffers were shared. A script may set up many in turn.
        self._replicas: weakref.WeakKeyDictionary[Replica, bool] = weakref.WeakKeyDictionary()
        self._forwards = self._backwards = self._optimizer_steps = self._own_calls = 0
        self._at_start = self.counts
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
    def own_rows(self) -> slice:
        return ALL_ROWS if self._step is None else self._step.own_rows

    @property
    def counts(self) -> Counts:
        calls = self._team.control.joint_calls - self._own_calls
        return Counts(self._forwards, self._backwards, self._optimizer_steps, calls)

    def begin(self, step: Step) -> None:
        earlier = self._step
        if earlier is not None and self.counts == self._at_start:  # one step with batches of several loaders
            step.fillers = tuple(rank for rank in step.fillers if rank in earlier.fillers)
        self.end(earlier)
        self._step, self._at_start, self.gone = step, self.counts, step.gone
        self._evenness.begin_step(step.shape)
        if step.fillers:
            active = tuple(rank for rank in range(self._team.size) if rank not in step.fillers)
            is_filler = self._team.rank in step.fillers
            self._publish(replace(self._regular, contributors=active, fillers=step.fillers, is_filler=is_filler))
            for replica in self.replicas if is_filler else ():
                self._while_filling.enter_context(keeping_statistics(replica.module))

    def end(self, step: Step | None) -> None:
        """Unless another has begun since. Involves no other rank."""
        if step is not None and step is self._step:
            self._stop_filling(step)
            self._evenness.end_step()
            self._step = None

    def before_forward(self, replica: Replica) -> None:
        """As under ddp, the first one of an evaluation gives all ranks one model to score."""
        self._forwards += 1
        if replica.module.training and torch.is_grad_enabled():
            self._replicas[replica] = True
        self._share_buffers(replica)

    def share_buffers(self) -> None:
        """Before a rank leaves a loop without a single forward. All ranks call it together."""
        for replica in self.replicas:
            self._share_buffers(replica)

    def note_optimizer_step(self) -> None:
        self._optimizer_steps += 1
        taken = self._optimizer_steps - self._at_start.optimizer_steps
        if self._step is not None and 0 < self._step.most_optimizer_steps <= taken:
            self._stop_filling(self._step)

    @contextlib.contextmanager
    def own_calls(self) -> Iterator[None]:
        """Around collectives that say nothing of what the user's loop does."""
        before = self._team.control.joint_calls
        yield
        self._own_calls += self._team.control.joint_calls - before

    @contextlib.contextmanager
    def users_collective(self) -> Iterator[None]:
        """After backward, it may be of a running total, of which a filler has its part."""
        has_trained = self._backwards != self._at_start.backwards
        before, self._state = self._state, self._regular if has_trained else self._state
        try:
            with self._evenness.users_step(not has_trained):
                yield
        finally:
            self._state = before

    def _share_buffers(self, replica: Replica) -> None:
        if not replica.module.training and self._replicas[replica]:
            self._replicas[replica] = False
            with self.own_calls():
                replica.share_buffers()

    def _note_backward(self) -> None:
        self._backwards += 1

    def _stop_filling(self, step: Step) -> None:
        if self._backwards != self._at_start.backwards:
            source = next(rank for rank in range(self._team.size) if rank not in step.fillers)
            for replica in self.replicas:
                replica.take_buffers_from(source)
        self._while_filling.close()
        self._publish(self._regular)

    def _publish(self, state: StepState) -> None:
        if state is not self._state:
            self._state = state
            self._team.step_has_changed()
