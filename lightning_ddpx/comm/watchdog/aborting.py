"""Frees the GPU after a fault. A NCCL kernel whose peers never launch theirs never ends, nor does a wait for it."""

import contextlib
import enum
import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch

from lightning_ddpx._torch import abort_together, count_collectives, nccl_groups
from lightning_ddpx.comm.reports import Status
from lightning_ddpx.comm.watchdog.board import run_within

if TYPE_CHECKING:
    from lightning_ddpx.comm.team import Team

log = logging.getLogger("lightning_ddpx")


class Abort(enum.Enum):
    """An aborted collective leaves garbage, and the kernels behind it then run on that."""

    AFTER_AVERAGE = enum.auto()  # the GPU had the last gradients that an optimizer was given
    IN_AVERAGE = enum.auto()  # it did not, so the weights may be garbage too


class Aborter:
    """For a run on GPUs. Ranks that all stop at the same collective keep their groups, for the script to use."""

    def __init__(self, team: "Team", roll_call: Callable[[], Mapping[int, Status]]) -> None:
        self.launched: dict[str, int] | None = None  # on each NCCL group, once this rank has stopped
        self.aborting_since: float | None = None
        self._team, self._roll_call = team, roll_call
        self._stopping, self._probing = threading.Lock(), threading.Lock()

    def stop(self, fault: str, device: torch.device, seconds: float) -> None:
        """This rank launches nothing more. The others get `seconds` to say so too, and its GPU as long to finish."""
        with self._stopping:
            if self.launched is not None:
                return
            self.launched = _count_launches()
            # Equal counts are not enough: a GPU that has failed never runs what its host has launched.
            if self.launched and not (self._stop_in_step(self.launched, seconds) and _drains(device, seconds)):
                self._abort(fault, Abort.AFTER_AVERAGE if self._has_averaged(seconds) else Abort.IN_AVERAGE)

    def unblock(self, fault: str, device: torch.device, seconds: float) -> None:
        """For a host that may be waiting for its GPU. It goes on from there, so the weights must be sound."""
        if not self._probing.acquire(blocking=False):
            return
        is_stuck = _count_launches() and not _drains(device, seconds) and self._has_averaged(seconds)
        with self._stopping:
            if is_stuck and self.launched is None:
                self.launched = _count_launches()
                self._abort(fault, Abort.AFTER_AVERAGE)
        self._probing.release()

    def _abort(self, fault: str, outcome: Abort) -> None:
        log.error(f"Rank {self._team.rank} aborts NCCL, since not all ranks will finish its collectives: {fault}")
        self._team.note_abort(outcome)
        self.aborting_since = time.monotonic()
        with contextlib.suppress(RuntimeError):  # that of a GPU that has failed would hide the fault
            abort_together(nccl_groups())
        self.aborting_since = None

    def _has_averaged(self, seconds: float) -> bool:
        average = self._team.last_average
        return average is None or _returns(average.synchronize, seconds)

    def _stop_in_step(self, mine: dict[str, int], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            answers = self._roll_call()
            stopped = [status.launched for status in answers.values() if status.launched is not None]
            differs = any(count != mine.get(name, count) for theirs in stopped for name, count in theirs.items())
            if differs or len(answers) < self._team.size:
                return False
            if len(stopped) == self._team.size:
                return True
        return False


def _count_launches() -> dict[str, int]:
    return {group.group_name: count_collectives(group) for group in nccl_groups()}


def _drains(device: torch.device, seconds: float) -> bool:
    return _returns(partial(torch.cuda.synchronize, device), seconds)


def _returns(wait: Callable[[], object], seconds: float) -> bool:
    """Whether a wait for the GPU ends in time, and without an error."""
    has_returned = threading.Event()

    def try_waiting() -> None:
        with contextlib.suppress(RuntimeError):
            wait()
            has_returned.set()

    run_within(seconds, try_waiting)
    return has_returned.is_set()
