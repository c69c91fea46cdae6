"""Finds the team of a process group, so that nothing which is copied or pickled has to hold one."""

import contextlib
import weakref
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_ddpx._torch import store_of
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.team import Solo, Team

BACKENDS = ("auto", "shm", "gloo", "nccl")

ALONE = Solo()  # shared, so no run may be opened on it
_WORLDS: "weakref.WeakKeyDictionary[dist.ProcessGroup, Team]" = weakref.WeakKeyDictionary()
_DEFAULTS: list[Team] = []  # not a context variable, since autograd's threads must see it
_ABORTED: Call[bool] = Call("starting after a fault", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def find_team(group: dist.ProcessGroup | None = None) -> Team:
    """Without a group, the innermost run's team, or else that of all ranks. It involves no other rank."""
    if group is None:
        return _DEFAULTS[-1] if _DEFAULTS else world_team()
    world = world_team()
    if world.size == 1 or group is dist.group.WORLD:
        return world
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not a member of the process group that it passed.")
    return ALONE if group.size() == 1 else world.subgroup(group)


def world_team() -> Team:
    group = dist.group.WORLD if dist.is_available() else None
    if group is None or group.size() == 1:
        return ALONE
    if group not in _WORLDS:
        close_destroyed_teams()
        _WORLDS[group] = Team(group)
    return _WORLDS[group]


@contextlib.contextmanager
def default_team(team: Team) -> Iterator[None]:
    """In here, calls that name no group find `team`."""
    _DEFAULTS.append(team)
    try:
        yield
    finally:
        _DEFAULTS.pop()


def working_alone(condition: bool = True) -> contextlib.AbstractContextManager[None]:
    return default_team(ALONE) if condition else contextlib.nullcontext()


def connect(group: dist.ProcessGroup | None = None, backend: str = "auto") -> Team:
    """The group's team, with `backend` ready. All its ranks call it together.

    Outside a run, later calls use that backend too. A run keeps its own, which is what "auto" then means.
    """
    check_backend(backend)
    team = find_team(group)
    if backend == "nccl" and team.size > 1 and "nccl" not in dist.get_backend_config(group):
        raise ValueError(f"backend='nccl' needs a NCCL process group, but this one uses {dist.get_backend(group)}.")
    if team.run is not None:
        team.prepare(team.backend if backend == "auto" else backend)
    elif team.size > 1:
        team.prepare(backend)
        team.set_defaults(backend)
    return team


def disconnect() -> None:
    """Close every connection. Involves no other rank."""
    for team in list(_WORLDS.values()):
        team.close()


def close_destroyed_teams() -> None:
    """A team closes when its group is freed. This is for a destroyed group that someone still holds."""
    for group in list(_WORLDS):
        if group is not dist.group.WORLD:
            _WORLDS.pop(group).close()


def renew_aborted_group() -> None:
    """Before a run, all ranks together. If a fault has made any abort NCCL, they replace the default group."""
    team = world_team()
    if not team.faults or team.run is not None or "nccl" not in dist.get_backend_config():
        return
    if any(team.exchange(_ABORTED, team.abort is not None).values()):
        # Under a new prefix, or a rank could read the old group's address.
        store, backend = dist.PrefixStore("renewed", store_of(dist.group.WORLD)), dist.get_backend()  # type: ignore[arg-type]
        dist.destroy_process_group()
        timeout = timedelta(seconds=team.timeout)
        dist.init_process_group(backend, store=store, rank=team.rank, world_size=team.size, timeout=timeout)


def check_backend(backend: str, device: torch.device | None = None) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
    if backend == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
        raise ValueError("backend='nccl' needs CUDA and NCCL, and this machine has none. Use backend='auto'.")
    needed = {"shm": "cpu", "nccl": "cuda"}.get(backend)
    if device is not None and needed not in (None, device.type):
        raise ValueError(f"backend={backend!r} works on {needed} devices, not on {device}. Use backend='auto'.")
