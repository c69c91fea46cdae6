"""Finds the team of a process group, so that nothing which is copied or pickled has to hold one."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from lightning_ddpx.comm.team import Team

BACKENDS = ("auto", "shm", "gloo", "nccl")
DEFAULT_TIMEOUT_SECONDS = 1800.0

# For each group: its teams with and without shared memory, the one in use last.
_TEAMS: dict[dist.ProcessGroup, dict[bool, Team]] = {}
_alone = False


@contextlib.contextmanager
def working_alone(condition: bool = True) -> Iterator[None]:
    """In here, calls that name no group do not find the default one."""
    global _alone
    before, _alone = _alone, _alone or condition
    try:
        yield
    finally:
        _alone = before


def check_backend(backend: str, device: torch.device | None = None) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
    if backend == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
        raise ValueError("backend='nccl' needs CUDA and NCCL, and this machine has none. Use backend='auto'.")
    needed = {"shm": "cpu", "nccl": "cuda"}.get(backend)
    if device is not None and needed not in (None, device.type):
        raise ValueError(f"backend={backend!r} works on {needed} devices, not on {device}. Use backend='auto'.")


def find_team(group: dist.ProcessGroup | None = None) -> Team | None:
    """The team in use on `group`, made if this is its first call. None if this process works alone."""
    if _alone and group is None:
        return None
    teams = _TEAMS.get(group or dist.group.WORLD) if _TEAMS else None  # type: ignore[arg-type]
    return next(reversed(teams.values())) if teams else connect(group)


def connect(group: dist.ProcessGroup | None = None, backend: str = "auto", timeout: float | None = None) -> Team | None:
    """Like `find_team`, and makes `backend` the one that later calls on `group` use."""
    check_backend(backend)
    if not (dist.is_available() and dist.is_initialized()) or (_alone and group is None):
        return None
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not a member of the process group that it passed.")
    group = group or dist.group.WORLD
    assert group is not None
    if backend == "nccl" and "nccl" not in dist.get_backend_config(group):
        raise ValueError(f"backend='nccl' needs a NCCL process group, but this one uses {dist.get_backend(group)}.")
    if group.size() == 1:
        return None
    for old in [old for old in _TEAMS if _is_destroyed(old)]:
        disconnect(old)
    teams, gloo_only = _TEAMS.setdefault(group, {}), backend == "gloo"
    team = teams.pop(gloo_only) if gloo_only in teams else Team(group, gloo_only, timeout or _timeout_of(group))
    teams[gloo_only] = team
    if timeout is not None:
        team.monitor.timeout = timeout
    if backend == "shm" and team.why_no_shm:
        raise RuntimeError(
            f"backend='shm' needs all ranks on one Linux host, but {team.why_no_shm}. Use 'auto' or 'gloo'."
        )
    return team


def resolve_backend(team: Team | None, backend: str, device: torch.device) -> str:
    if team is not None:
        return team.transport(device).name
    return backend if backend != "auto" else "nccl" if device.type == "cuda" else "shm"


def disconnect(group: dist.ProcessGroup | None = None) -> None:
    """Close the group's teams. Involves no other rank."""
    for team in _TEAMS.pop(group or dist.group.WORLD, {}).values():  # type: ignore[arg-type]
        team.close()


def _is_destroyed(group: dist.ProcessGroup) -> bool:
    try:
        dist.get_backend(group)
    except ValueError:
        return True
    return False


def _timeout_of(group: dist.ProcessGroup) -> float:
    """The timeout that the user gave torch."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout.total_seconds()
    except (AttributeError, RuntimeError):
        return DEFAULT_TIMEOUT_SECONDS
