"""Takes the ranks from their launch to a connected team, or else ends them all with the reason."""

import contextlib
import signal
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from lightning_ddpx.comm.addresses import interface_for_default_group
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import world_team
from lightning_ddpx.comm.rendezvous import EarlySigterm, Rendezvous
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.watchdog.lifelines import silence_within
from lightning_ddpx.comm.watchdog.monitor import STORE_IS_GONE
from lightning_ddpx.run import processes
from lightning_ddpx.trainer.private.compat import running_trainer_of
from lightning_ddpx.trainer.private.signals import sigterm_exit

if TYPE_CHECKING:
    from lightning_ddpx.trainer.strategy import StrategyHooks

_MET: Call[bool] = Call("the end of the rendezvous", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def meet(strategy: "StrategyHooks", timeout: float) -> None:
    """Make torch's default group, and connect its team."""
    children = strategy.scripts_launched_here()
    find_fault = processes.watch_relatives(strategy.global_rank - strategy.local_rank, children)
    silent_seconds = silence_within(strategy.grace_period)
    rendezvous = Rendezvous(strategy.global_rank, strategy.world_size, timeout, silent_seconds, find_fault)
    try:
        with processes.handling_sigterm(partial(setattr, rendezvous, "has_sigterm", True)):
            _connect(strategy, rendezvous)
    except BaseException as error:
        for child in children.values():  # those that are still loading the script have heard of nothing
            child.terminate()
        strategy.withhold_checkpoints(running_trainer_of(strategy.lightning_module))
        if isinstance(error, EarlySigterm):
            raise sigterm_exit(strategy) from None
        raise
    if rendezvous.has_sigterm:  # too late for the vote
        signal.raise_signal(signal.SIGTERM)


def _connect(strategy: "StrategyHooks", rendezvous: Rendezvous) -> None:
    cluster: Any = strategy.cluster_environment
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


def _make_group(strategy: "StrategyHooks", store: dist.Store) -> None:
    uses_gloo = strategy.process_group_backend == "gloo" or strategy.root_device.type == "cpu"
    try:
        with contextlib.ExitStack() as undo:
            if strategy.num_nodes > 1 and uses_gloo:
                undo.enter_context(interface_for_default_group(store, strategy.global_rank, strategy.world_size))
            strategy.make_default_group(store)
    except dist.DistNetworkError as error:
        raise RankError(f"Rank {strategy.global_rank} cannot start: {STORE_IS_GONE}") from error
