"""Owns all that lasts from `fabric.launch()` on."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddpx.comm.team import DEFAULT_GRACE_SECONDS, Team
from lightning_ddpx.fabric.optimizers import Optimizers
from lightning_ddpx.fabric.steps import Steps
from lightning_ddpx.run import options
from lightning_ddpx.run.evenness import Evenness
from lightning_ddpx.run.patches import wrapped
from lightning_ddpx.run.processes import announce_failure
from lightning_ddpx.run.replicas import Replicas
from lightning_ddpx.sync.comparing import check_same_settings
from lightning_ddpx.sync.wrapper import DistributedDataParallel, replica_of

_OPEN: list["Run"] = []


class Run(contextlib.ExitStack):
    """Fabric never says when it has finished, so a run lasts until the process ends, or another Fabric is launched."""

    grace_period = DEFAULT_GRACE_SECONDS
    terminated_at = None  # signals are the script's own affair
    allows_routine = True
    ends_together = False

    def __init__(self, team: Team, device: torch.device, chosen: options.Options) -> None:
        super().__init__()
        self.team, self.device, self.thread = team, device, threading.current_thread()
        self.backend, self.timeout = team.backend, chosen.timeout
        self.evenness = Evenness(team)
        self.steps = Steps(team, self.evenness)
        self.optimizers = self.enter_context(Optimizers(team, device, chosen.shard_optimizer))
        self._chosen = chosen
        self._steps_taken: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def open(self, on_exception: Callable[[BaseException], None]) -> None:
        """All ranks call it together."""
        for earlier in [run for run in _OPEN if (run.team.size > 1) == (self.team.size > 1)]:
            earlier.close()
        _OPEN.append(self)
        self.callback(_OPEN.remove, self)
        team, chosen = self.team, self._chosen
        self.enter_context(team.running(self))
        if team.size > 1:
            self.enter_context(wrapped(sys, "excepthook", partial(_report_first, on_exception)))
        team.prepare(chosen.backend)
        self.backend = chosen.backend  # only now, since the ranks had to agree on it over the one before
        team.set_defaults(chosen.backend, chosen.timeout)
        check_same_settings(team, options.common_to_ranks(chosen), "settings")
        self.enter_context(self.evenness.watching(chosen.uneven))
        self.enter_context(self.steps.leading())

    @property
    def is_open(self) -> bool:
        return self in _OPEN

    def wrap(self, module: nn.Module) -> DistributedDataParallel:
        is_on_gpu = any(one.device == self.device and not one.is_cpu for one in module.parameters())
        wrapper = options.wrap(module, self._chosen, [self.device] if is_on_gpu else [])
        replica = replica_of(wrapper)
        self.steps.follow(replica)
        self.optimizers.add_module(module)
        wrapper.register_forward_pre_hook(torch.compiler.disable(lambda *_: self.steps.before_forward(replica)))
        return wrapper

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks why this one fails. They are then out of step, so a later launch connects afresh."""
        self.evenness.explain(error)
        announce_failure(self.team, error)
        self.close()
        self.team.retire()

    def step(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        self.optimizers.check_gradients(_parameters_of(optimizer))
        result = step()
        self.steps.note_optimizer_step()
        self._steps_taken[optimizer] = taken = self._steps_taken.get(optimizer, 0) + 1
        if (interval := options.interval_of_checks(self._chosen)) and taken % interval == 0:
            stepped = set(map(id, _parameters_of(optimizer)))
            modules = [replica.module for replica in self.steps.replicas]
            self.check_replicas([one for one in modules if not stepped.isdisjoint(map(id, one.parameters()))])
        return result

    def check_replicas(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            Replicas(self.team, module, partial(options.interval_of_checks, self._chosen)).check()

    def hear_of_sigterm(self) -> None:
        pass

    def tell_news(self) -> None:
        pass


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """Lazily, since most steps never ask."""
    return (one for group in optimizer.param_groups for one in group["params"])


def _report_first(
    on_exception: Callable[[BaseException], None], excepthook: Callable, kind: type, error: BaseException, trace: Any
) -> None:
    on_exception(error)
    excepthook(kind, error, trace)
