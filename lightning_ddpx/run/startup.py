"""Takes the ranks from their launch to a connected team, or else ends them all with the reason."""

import contextlib
import signal
import subprocess
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from lightning_ddpx.comm.addresses import interface_for_default_group
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import world_team
from lightning_ddpx.comm.rendezvous import EarlySigterm, Rendezvous
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.watchdog.lifelines import silence_within
from lightning_ddpx.comm.watchdog.monitor import STORE_IS_GONE
from lightning_ddpx.run import processes
from lightning_ddpx.run.options import START_SECONDS

_MET: Call[bool] = Call("the end of the rendezvous", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class Starting(Protocol):
    """A strategy."""

    backend: str
    timeout: float
    grace_period: float
    cluster_environment: Any

    @property
    def global_rank(self) -> int: ...

    @property
    def local_rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def num_nodes(self) -> int: ...

    @property
    def root_device(self) -> torch.device: ...

    def scripts_launched_here(self) -> dict[int, subprocess.Popen]: ...

    def make_default_group(self, store: dist.Store) -> None: ...


def meet(strategy: Starting) -> None:
    """Make torch's default group, and connect its team. Raises `EarlySigterm` on all ranks if one has received it."""
    timeout = strategy.timeout + START_SECONDS
    children = strategy.scripts_launched_here()
    find_fault = processes.watch_relatives(strategy.global_rank - strategy.local_rank, children)
    silent_seconds = silence_within(strategy.grace_period)
    rendezvous = Rendezvous(strategy.global_rank, strategy.world_size, timeout, silent_seconds, find_fault)
    try:
        with processes.handling_sigterm(partial(setattr, rendezvous, "has_sigterm", True)):
            _connect(strategy, rendezvous)
    except BaseException:
        for child in children.values():  # those that are still loading the script have heard of nothing
            child.terminate()
        raise
    if rendezvous.has_sigterm:  # too late for the vote
        signal.raise_signal(signal.SIGTERM)


def _connect(strategy: Starting, rendezvous: Rendezvous) -> None:
    cluster = strategy.cluster_environment
    try:
        _make_group(strategy, rendezvous.gather(cluster.main_address, cluster.main_port))
        team = world_team()
        team.set_defaults(team.backend, strategy.timeout)
        team.connect(strategy.backend)
        votes = team.exchange(_MET, rendezvous.has_sigterm)
    except BaseException as error:
        rendezvous.close(processes.describe_failure(strategy.global_rank, error))
        raise
    rendezvous.close()
    if any(votes.values()):
        raise EarlySigterm


def _make_group(strategy: Starting, store: dist.Store) -> None:
    uses_gloo = strategy.backend == "gloo" or strategy.root_device.type == "cpu"
    try:
        with contextlib.ExitStack() as undo:
            if strategy.num_nodes > 1 and uses_gloo:
                undo.enter_context(interface_for_default_group(store, strategy.global_rank, strategy.world_size))
            strategy.make_default_group(store)
    except dist.DistNetworkError as error:
        raise RankError(f"Rank {strategy.global_rank} cannot start: {STORE_IS_GONE}") from error
