"""The ranks of one process group, as one of them sees it."""

import contextlib
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn, Protocol, TypeVar

import torch
import torch.distributed as dist

from lightning_ddpx import _torch
from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Answers, Call, Facts, Filler, Idle
from lightning_ddpx.comm.connection import Connection
from lightning_ddpx.comm.control import Control
from lightning_ddpx.comm.meter import Meter
from lightning_ddpx.comm.reports import Progress, SubgroupProgress
from lightning_ddpx.comm.step import StepState
from lightning_ddpx.comm.transports.base import POLL_SECONDS, Link, Transport
from lightning_ddpx.comm.transports.local import LocalTransport
from lightning_ddpx.comm.watchdog.aborting import Abort
from lightning_ddpx.comm.watchdog.monitor import CLOSING_SECONDS, Monitor

T = TypeVar("T")
Listener = Callable[..., None]

DEFAULT_TIMEOUT_SECONDS = 1800.0
DEFAULT_GRACE_SECONDS = 25.0  # SLURM, Kubernetes and torchrun kill after 30
_BACKEND: Call[str] = Call("choosing a backend", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class Run(Protocol):
    """What a team reads from the run that uses it."""

    backend: str
    timeout: float
    device: torch.device
    ends_together: bool  # otherwise a rank may exit while others work on

    @property
    def grace_period(self) -> float: ...

    @property
    def terminated_at(self) -> float | None: ...

    @property
    def allows_routine(self) -> bool: ...

    def hear_of_sigterm(self) -> None: ...

    def tell_news(self) -> None:
        """Send what the other ranks must have heard before the next call."""


class Reducer(Protocol):
    """What a team needs of those who average gradients on it."""

    buckets_sent: int

    def send_buckets_up_to(self, count: int) -> None: ...

    def join_backward(self) -> None: ...

    def follow_step(self) -> None: ...


class Team:
    """There is one for each process group. The ranks connect at their first call, and again after `retire`.

    It keeps no state of a run or a step. Their owners are pushed onto it for as long as they last, and it reads the
    innermost. A subgroup reads those of the team of all ranks, its `world`.
    """

    def __init__(self, group: dist.ProcessGroup | None, world: "Team | None" = None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.name = "" if group is None else group.group_name
        self.members = (0,) if group is None else tuple(dist.get_process_group_ranks(group))  # as ranks of the world
        self.world: Team = world or self
        self.meter = Meter()
        self._control = Control(self)
        self._connection: Connection | None = None
        self._regular_step = StepState.regular(self.size)
        self._default_backend = "auto"
        self._default_timeout = DEFAULT_TIMEOUT_SECONDS
        self._overlapping: Reducer | None = None
        # Only the world has any of these.
        self._faults = 0
        self._abort: Abort | None = None
        self._last_average: torch.Event | None = None
        self._subgroups: dict[str, Team] = {}
        self._runs: list[Run] = []
        self._steps: list[Callable[[], StepState]] = []
        self._listeners: list[tuple[Call[Any], Hashable, Listener]] = []
        self._reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self._group: Callable[[], dist.ProcessGroup | None] = lambda: None
        if group is not None:
            self._group = weakref.ref(group, self._group_was_freed)
            self._default_timeout = _torch.timeout_of(group) or DEFAULT_TIMEOUT_SECONDS

    # Calls

    @property
    def control(self) -> Control:
        return self._control

    def exchange(self, call: Call[Facts], facts: Facts | None = None, detail: Hashable = None) -> Answers[Facts]:
        """Enter `call` with the other ranks, and return what each has said."""
        if self._runs:
            self._runs[-1].tell_news()
        return self._control.exchange(call, facts, detail)

    def settle(self) -> None:
        """Wait for a deferred vote. Until then, `step` may wrongly say that the other ranks are all active."""
        self.world._control.settle()

    def transport(self, device: torch.device, backend: str = "auto") -> Transport:
        """For tensors on `device`. "auto" is the backend in use, and any other must have been prepared."""
        self.settle()
        return self._connected().transport(device, self.backend if backend == "auto" else backend)

    def link(self) -> Link:
        return self._connected().link(self.backend)

    # What the innermost run says

    @property
    def run(self) -> Run | None:
        runs = self.world._runs
        return runs[-1] if runs else None

    @property
    def depth(self) -> int:
        """How many runs are open."""
        return len(self.world._runs)

    @property
    def backend(self) -> str:
        return self._default_backend if (run := self.run) is None else run.backend

    @property
    def timeout(self) -> float:
        return self._default_timeout if (run := self.run) is None else run.timeout

    @property
    def step(self) -> StepState:
        steps = self.world._steps
        if not steps:
            return self._regular_step
        return steps[-1]() if self.world is self else steps[-1]().within(self.members)

    def running(self, run: Run) -> contextlib.AbstractContextManager[None]:
        return _pushed(self._runs, run)

    @contextlib.contextmanager
    def following(self, step: Callable[[], StepState]) -> Iterator[None]:
        try:
            with _pushed(self._steps, step):
                self.step_has_changed()
                yield
        finally:
            self.step_has_changed()

    def step_has_changed(self) -> None:
        for reducer in list(self._reducers):
            reducer.follow_step()

    def listening(
        self, call: Call[Any], listener: Listener, key: Hashable = None
    ) -> contextlib.AbstractContextManager[None]:
        """For a call whose stand-in needs something of the run."""
        return _pushed(self._listeners, (call, key, listener))

    def listener(self, call: Call[Any], key: Hashable = None) -> Listener:
        return next(listener for *known, listener in reversed(self._listeners) if known == [call, key])

    # Gradients

    @property
    def overlapping(self) -> Reducer | None:
        """The one reducer that may send buckets during backward. Two could interleave differently on each rank."""
        return self._overlapping

    def let_overlap(self, reducer: Reducer) -> None:
        """All ranks call it together, while no bucket is in flight."""
        self._overlapping = reducer

    @property
    def last_average(self) -> torch.Event | None:
        """Marks the point at which a GPU has the last gradients that an optimizer may have been given."""
        return self._last_average

    def note_average(self, device: torch.device) -> None:
        """After a sync on a GPU. Once a fault is known, NCCL may be aborted, so no optimizer must get its result."""
        average = torch.Event(device)
        average.record()
        self.world._last_average = average
        if (monitor := self.world.monitor) is not None:
            monitor.check()

    def add_reducer(self, reducer: Reducer) -> None:
        self.world._reducers.add(reducer)
        self.let_overlap(reducer)

    def remove_reducer(self, reducer: Reducer) -> None:
        self.world._reducers.discard(reducer)
        if self._overlapping is reducer:
            self._overlapping = None

    # Subgroups

    def subgroup(self, group: dist.ProcessGroup) -> "Team":
        known = self._subgroups.get(group.group_name)
        if known is None or known._group() is not group:
            known = self._subgroups[group.group_name] = Team(group, self)
        return known

    # The connection

    def connect(self, backend: str) -> None:
        """All ranks call it together. Otherwise they connect at their first call."""
        self._connected(backend)

    def prepare(self, backend: str) -> None:
        """Make `backend` ready, on all ranks together."""
        connection = self._connected(backend)
        choices = self.exchange(_BACKEND, backend).facts
        if difference := first_difference(choices, key=lambda choice: choice == "gloo"):
            raise ValueError(
                f"Rank {difference.first_rank} asked for backend={difference.first!r} but rank {difference.rank} for "
                f"{difference.other!r}. All ranks must use one backend."
            )
        connection.prepare(backend)

    def set_defaults(self, backend: str, timeout: float | None = None) -> None:
        """For calls outside any run. Like the process group, they outlast the run or wrapper that chose them."""
        self._default_backend = backend
        self._default_timeout = timeout or self._default_timeout

    @property
    def why_no_shm(self) -> str | None:
        return None if self._connection is None else self._connection.why_no_shm

    @property
    def faults(self) -> int:
        """How many runs have failed."""
        return self.world._faults

    @property
    def abort(self) -> Abort | None:
        """None unless this rank has aborted NCCL after a fault."""
        return self._abort

    def note_abort(self, abort: Abort) -> None:
        self._abort = abort

    @property
    def monitor(self) -> Monitor | None:
        """None until the ranks have connected."""
        return None if self._connection is None else self._connection.monitor

    def fail(self, fault: str) -> NoReturn:
        """For what only this rank knows, and the others would wait on."""
        self._connected().monitor.fail(fault)

    def progress(self) -> Progress:
        """Also called from the monitor's thread."""
        group = self._group()
        subgroups = {}
        for team in list(self._subgroups.values()):
            waits_in = team.control.call if team.control.is_waiting else None
            subgroups[team.name] = SubgroupProgress(team.members, team.control.position, waits_in)
        torch_calls = 0 if group is None else _torch.count_collectives(group)
        return Progress(self._control.position, torch_calls, subgroups)

    def count_collectives(self) -> int:
        """The gathers and reductions of this rank, in subgroups too, and its calls of torch.distributed."""
        ours = sum(team.meter.gathers_and_reductions for team in (self, *self._subgroups.values()))
        return ours + self.progress().torch_calls

    def retire(self) -> None:
        """After a fault the ranks are out of step, so their next call connects afresh. Involves no other rank."""
        self._faults += 1
        for team in (*self._subgroups.values(), self):
            team._control = Control(team)
            if team._connection is not None:
                team._connection.retire()

    def close(self) -> None:
        """Involves no other rank."""
        for team in (*self._subgroups.values(), self):
            connection, team._connection, team._control = team._connection, None, Control(team)
            if connection is not None:
                connection.close()

    def _group_was_freed(self, _: object) -> None:
        """A destroyed group's store must go with it, or the next group would find the old addresses there."""
        was_open = self._connection is not None and not self._connection.is_closed
        self.close()
        if was_open and self.world is self and self.rank != 0:
            time.sleep(CLOSING_SECONDS + POLL_SECONDS)  # rank 0 may keep its store that much longer than torch would

    def _connected(self, backend: str | None = None) -> Connection:
        if self._connection is None or self._connection.monitor.is_retired:
            group = self._group()
            if group is None:
                raise RuntimeError(f"Rank {self.rank} has made a call on a process group that was destroyed.")
            self._connection = Connection(self, group, backend or self.backend, self._connection)
        return self._connection


class Solo(Team):
    """A process that works alone."""

    def __init__(self) -> None:
        super().__init__(None)

    def exchange(self, call: Call[Facts], facts: Facts | None = None, detail: Hashable = None) -> Answers[Facts]:
        return Answers.same_for_all(1, facts, detail)

    def transport(self, device: torch.device, backend: str = "auto") -> Transport:
        return LocalTransport(device, self.backend if backend == "auto" else backend)

    def prepare(self, backend: str) -> None:
        pass


@contextlib.contextmanager
def _pushed(stack: list[T], item: T) -> Iterator[None]:
    stack.append(item)
    try:
        yield
    finally:
        stack.remove(item)
