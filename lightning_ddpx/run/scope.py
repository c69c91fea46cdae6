"""Owns all that lasts one run."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import default_team, world_team
from lightning_ddpx.comm.team import DEFAULT_GRACE_SECONDS, DEFAULT_TIMEOUT_SECONDS, Solo, Team
from lightning_ddpx.contrastive.base import PairLoss
from lightning_ddpx.run.evenness import Evenness
from lightning_ddpx.run.lockstep import Lockstep
from lightning_ddpx.run.logs import SyncedLog, Write
from lightning_ddpx.run.metrics import Metrics
from lightning_ddpx.run.patches import assigned
from lightning_ddpx.run.processes import announce_failure
from lightning_ddpx.run.replicas import Replicas
from lightning_ddpx.run.shards import Shards
from lightning_ddpx.run.signals import Signals, Wish
from lightning_ddpx.sync.replica import Replica

_END: Call[int] = Call("the end of the run", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class Scope(contextlib.ExitStack):
    """Whatever a run changes is entered here, and `close` undoes it in reverse order. So runs nest.

    With the defaults it is the scope of no run, whose parts do nothing.

    Args:
        write_log: Records a value that the ranks have logged.
        metric_owners: Returns the objects that may hold torchmetrics metrics.
    """

    ends_together = True

    def __init__(
        self,
        team: Team | None = None,
        device: torch.device | str = "cpu",
        write_log: Write = lambda *_: None,
        metric_owners: Callable[[], Sequence[object]] = list,
    ) -> None:
        super().__init__()
        self.team, self.device = team or Solo(), torch.device(device)
        self.backend, self.timeout = self.team.backend, DEFAULT_TIMEOUT_SECONDS
        self.outer: Scope | None = None
        self.signals = Signals()
        self.log = SyncedLog(self.team, self.device, write_log)
        self.metrics = Metrics(self.team, metric_owners)
        self.evenness = Evenness(self.team)
        self.lockstep = Lockstep(self.team, self.device, self.log, self.metrics, self.signals, self.evenness)
        self.shards = Shards(self.replica, self.device, list)
        self.replicas = Replicas(self.team, self.replica.module, lambda: None)

    @property
    def replica(self) -> Replica:
        return self.lockstep.replica

    @property
    def grace_period(self) -> float:
        return self.signals.grace_period

    @property
    def terminated_at(self) -> float | None:
        return self.signals.terminated_at

    @property
    def allows_routine(self) -> bool:
        return not self.log.is_read_between_calls

    def hear_of_sigterm(self) -> None:
        self.signals.hear(Wish.STOP)

    def tell_news(self) -> None:
        self.log.send_late()

    def open(
        self, backend: str, timeout: float, uneven: str = "auto", grace_period: float = DEFAULT_GRACE_SECONDS
    ) -> None:
        """All ranks call it together."""
        self.timeout, self.signals.grace_period = timeout, grace_period
        if isinstance(outer := world_team().run, Scope):
            self.outer = outer
            outer.team.settle()
            outer.tell_news()
            self.enter_context(outer.replica.paused())  # this run's model may hold that one's
        self.callback(torch.autograd.set_multithreading_enabled, torch.autograd.is_multithreading_enabled())
        self.enter_context(default_team(self.team))
        self.enter_context(self.team.running(self))
        self.team.prepare(backend)
        self.backend = backend  # only now, since the ranks had to agree on it over the one before
        if self.outer is None:
            self.team.set_defaults(backend, timeout)
        self.enter_context(self.evenness.watching(uneven))
        self.enter_context(self.lockstep.leading())
        self.enter_context(self.log.listening())
        self.enter_context(self.metrics.listening())

    def train(
        self, replica: Replica, optimizers: Callable[[], Sequence[Optimizer]], check_every: Callable[[], int | None]
    ) -> None:
        self.enter_context(replica.kept())
        self.lockstep.train(replica)
        self.shards = Shards(replica, self.device, optimizers)
        self.replicas = Replicas(self.team, replica.module, check_every)
        for path, part in replica.module.named_modules(prefix=type(replica.module).__name__):
            if isinstance(part, PairLoss):  # so that ranks can tell two of one class apart
                self.enter_context(assigned(part, "path_in_run", path))

    def announce(self, error: BaseException) -> None:
        announce_failure(self.team, error)

    def outlive_rank_zero(self) -> None:
        if (monitor := self.team.monitor) is not None:
            monitor.outlive_rank_zero()

    def await_others(self) -> None:
        """Until all ranks are here, one may still ask something of this run. It is also the last vote on signals."""
        self.signals.act(self.team.exchange(_END, self.signals.vote()).values())

    def finish(self) -> None:
        """After `await_others`."""
        self.close()
        if self.outer is None:
            self.evenness.outlast_run()

    def abandon(self) -> None:
        """After a fault. Needs no other rank."""
        if (monitor := self.team.monitor) is not None:
            monitor.free_device()
        self.close()
        self.team.retire()
