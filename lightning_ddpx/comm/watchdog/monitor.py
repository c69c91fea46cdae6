"""Watches a rank's waits, and makes a fault anywhere end the job everywhere, with its cause."""

import enum
import logging
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist

from lightning_ddpx.comm.reports import (
    RankError,
    Status,
    describe_stall,
    find_lone_call,
    format_stacks,
    is_saving,
    name_ranks,
    torch_collective,
    working_frames,
)
from lightning_ddpx.comm.transports.base import POLL_SECONDS
from lightning_ddpx.comm.watchdog.aborting import Aborter
from lightning_ddpx.comm.watchdog.board import Board
from lightning_ddpx.comm.watchdog.lifelines import Lifelines, silence_within

if TYPE_CHECKING:
    from lightning_ddpx.comm.team import Team

log = logging.getLogger("lightning_ddpx")

REPORT_SECONDS = 60.0  # a wait this long is reported, with the late rank's stack
CHECK_SECONDS = 3.0  # how often a wait is checked for being a deadlock
ANSWER_SECONDS = 2.0  # a living rank answers within this
GRACE_SECONDS = 8.0  # what a busy rank gets to notice a fault
CLOSING_SECONDS = 3 * POLL_SECONDS  # how long rank 0 keeps the store, for the others to stop reading it
# From a rank's death to the fault. Its last words may still be on their way, and so may news of its host's other ranks.
_OBITUARY_SECONDS = 2 * POLL_SECONDS

STORE_IS_GONE = "rank 0, or the launcher that holds the job's store, has exited or was killed."
# Of the ranks in a long wait, only one asks the others what they are doing.
_ASKER, _TORCH_ASKER = "asker", "asker in a call of torch"


class _Notice(enum.Enum):
    FAULT = enum.auto()
    CLOSING = enum.auto()


class Monitor:
    """During a run it also guards the rank: one that does not notice a fault by itself is ended."""

    def __init__(self, store: dist.Store, team: "Team", lifelines: Lifelines | None) -> None:
        self.is_retired = False
        self._team, self._rank, self._size = team, team.rank, team.size
        self._faults: dict[int, str] = {}  # by how many the ranks had been through before
        self._fault_time = 0.0
        self._has_noticed = False
        # The current wait in a call of ours.
        self._last_wait_time = self._waited_seconds = self._next_check = 0.0
        self._is_reported = False
        self._suspect: tuple | None = None
        # The current wait in a call of torch.distributed: its number, and when it began.
        self._torch_wait = (0, 0.0)
        # When this rank was last seen saving, and when any was, as far as this one has asked.
        self._saved_at = self._any_saved_at = -math.inf
        self._lifelines, self._death_time = lifelines, math.inf
        self._aborter = Aborter(team, self._roll_call)
        self._board = Board(store, team.rank, team.size, self._hear, self._status, self._tick)
        if lifelines is not None:
            lifelines.watch(partial(self._guard, lifelines))

    def check(self) -> None:
        if self._faults and self._fault is not None:
            self._has_noticed = True
            raise self._error(self._fault)

    def waited(self, seconds: float) -> None:
        """Called a few times a second while this rank waits for others."""
        if seconds < self._waited_seconds or not self._is_waiting():  # a new wait
            self._next_check, self._is_reported, self._suspect = CHECK_SECONDS, False, None
        self._waited_seconds, self._last_wait_time = seconds, time.monotonic()
        self.check()
        check_world(self._team)
        self._check_farewell(seconds)

        if self._is_its_turn(seconds - self._team.timeout):
            self._fail_in_stall(f"the timeout of {self._team.timeout:g} s has passed.", seconds)
        if self._is_its_turn(self._seconds_past_grace(seconds)):
            self.find_last_save()
            if self._seconds_past_grace(seconds) >= 0:
                self._fail_in_stall("SIGTERM was received.", seconds)
        if seconds >= REPORT_SECONDS and not self._is_reported:
            self._is_reported = True
            self._report(_ASKER, self._team.control.call, seconds)
        elif seconds >= self._next_check:
            self._check_deadlock()
            # Ever more rarely, so that a long healthy wait of many ranks does not load the store.
            self._next_check = seconds + (POLL_SECONDS if self._suspect else seconds)

    def lost(self, rank: int | None) -> NoReturn:
        """A connection has closed. gloo does not say whose."""
        # If the rank left because of a fault, its notice is the better message, and this gives it time to arrive.
        answers = self._roll_call(skip=[] if rank is None else [rank])
        self.check()
        check_world(self._team)
        if rank is not None:
            gone = [rank]
        elif self._dead:
            gone = sorted(self._dead)
        elif self._board.reachable and answers:
            gone = [other for other in range(self._size) if other not in answers]
        else:
            gone = [0] if self._rank != 0 else []  # the store lives in rank 0, or on its host
        self.fail(describe_gone(gone), gone)

    def fail(self, fault: str, gone: Iterable[int] = ()) -> NoReturn:
        self.announce(fault, gone)
        raise self._error(fault)

    def announce(self, fault: str, gone: Iterable[int] = ()) -> None:
        """Tell every rank why the job ends, unless they have been told."""
        self._has_noticed = True
        if self._fault is None:
            self._note(self._team.faults, fault)
            self._board.post((_Notice.FAULT, (self._team.faults, fault)), ANSWER_SECONDS, self._dead.union(gone))

    def free_device(self) -> None:
        """After a fault, before anything waits for the GPU."""
        fault, run = self._fault, self._team.run
        if fault is not None and run is not None and run.device.type == "cuda":
            self._aborter.stop(fault, run.device, GRACE_SECONDS)

    def outlive_rank_zero(self) -> None:
        """After a fault, wait while rank 0 winds up: launchers kill every rank as soon as one has exited."""
        deadline = time.monotonic() + self._team.timeout
        while self._rank != 0 and time.monotonic() < deadline:
            status = self._roll_call(skip=range(1, self._size)).get(0)
            if status is None or status.is_retired:
                return

    def silent_ranks(self) -> list[int]:
        """After a fault, those that have exited or were killed."""
        answers = self._roll_call(seconds=GRACE_SECONDS)
        if not self._board.reachable:
            return [0]
        return [rank for rank in range(self._size) if rank not in answers]

    def find_last_save(self) -> float:
        """When any rank was last seen saving, by this one's clock."""
        ages = [status.seconds_since_saving for status in self._roll_call().values()]
        latest = time.monotonic() - min(ages, default=math.inf)
        self._any_saved_at = max(self._any_saved_at, self._saved_at, latest)
        return self._any_saved_at

    def retire(self) -> None:
        """This rank has wound up after a fault."""
        self._has_noticed = self.is_retired = True

    def close(self, store_stays: bool) -> None:
        self._has_noticed = True
        if self._lifelines is not None:
            self._lifelines.close()
        # The store may go with rank 0's group, and torch is loud about reading a store that has gone.
        if self._rank == 0 and not store_stays:
            self._board.post((_Notice.CLOSING, None), CLOSING_SECONDS, self._dead | {0})
        self._board.stop()

    def _error(self, fault: str) -> RankError:
        return RankError(f"Rank {self._rank} stops in {self._team.control.call}: {fault}")

    @property
    def _fault(self) -> str | None:
        return self._faults.get(self._team.faults)

    @property
    def _dead(self) -> frozenset[int]:
        return frozenset() if self._lifelines is None else self._lifelines.gone

    def _note(self, number: int, fault: str) -> None:
        if number not in self._faults:
            self._fault_time, self._faults[number] = time.monotonic(), fault

    def _is_waiting(self) -> bool:
        return time.monotonic() - self._last_wait_time < 2 * ANSWER_SECONDS

    def _seconds_past_grace(self, waited: float) -> float:
        run = self._team.run
        if run is None or run.terminated_at is None:
            return -math.inf
        return min(waited, time.monotonic() - max(run.terminated_at, self._any_saved_at)) - run.grace_period

    def _roll_call(self, skip: Iterable[int] = (), seconds: float = ANSWER_SECONDS) -> dict[int, Status]:
        return self._board.post(None, seconds, self._dead.union(skip))

    def _is_its_turn(self, overdue_seconds: float) -> bool:
        """To end a stall. The others give the asker the time to do it."""
        if overdue_seconds < 0:
            return False
        return overdue_seconds > 2 * ANSWER_SECONDS or self._board.claim(_ASKER, ANSWER_SECONDS)

    def _fail_in_stall(self, reason: str, seconds: float) -> NoReturn:
        stall = describe_stall(self._rank, self._team.control.call, seconds, self._size, self._roll_call())
        self.fail(f"{reason} {stall}")

    def _report(self, role: str, call: str, seconds: float) -> None:
        if not self._board.claim(role, ANSWER_SECONDS):
            return
        stall = describe_stall(self._rank, call, seconds, self._size, self._roll_call())
        log.warning(f"{stall}\nThe job goes on, and ends if this wait reaches the timeout of {self._team.timeout:g} s.")

    def _check_farewell(self, waited: float) -> None:
        """A round cannot end once a rank has left, but gloo does not notice if that rank's child holds its sockets."""
        if self._lifelines is not None and self._lifelines.farewell and self._team.control.is_waiting:
            rank, left_at = self._lifelines.farewell
            if min(waited, time.monotonic() - left_at) > CHECK_SECONDS:
                self.lost(rank)

    def _check_deadlock(self) -> None:
        """A rank that is seen twice in a call which needs a waiting one is stuck there."""
        before, self._suspect = self._suspect, None
        if not self._board.claim(_ASKER, ANSWER_SECONDS):
            return
        answers = self._roll_call()
        if (lone := find_lone_call(answers)) is None:
            return
        rank, call, waiting = lone
        self._suspect = lone, answers[rank].progress, answers[waiting].progress
        if self._suspect == before:
            self.fail(
                f"rank {rank} has entered {call}, but rank {waiting} has not. "
                f"Python stack of rank {rank}:\n{answers[rank].stack}"
            )

    # These run in the board's thread.

    def _hear(self, notice: tuple[_Notice, Any]) -> None:
        kind, content = notice
        if kind is _Notice.FAULT:
            self._note(*content)
        elif self._rank != 0:
            self._board.disconnect()

    def _status(self) -> Status:
        frames, progress, launched = working_frames(), self._team.progress(), self._aborter.launched
        stack = format_stacks(frames, limit=20)
        call, since_saving = torch_collective(frames), time.monotonic() - self._saved_at
        return Status(progress, self._is_waiting(), self.is_retired, call, stack, launched, since_saving)

    def _tick(self) -> None:
        if not self._is_waiting():
            self._board.resign(_ASKER)
        if self._team.run is not None and self._team.world is self._team and not self._has_noticed:
            self._watch_torch_call()

    def _watch_torch_call(self) -> None:
        call = torch_collective(working_frames())
        number = self._team.progress().torch_calls
        watched_number, start = self._torch_wait
        if call is None or number != watched_number:
            self._torch_wait = number, time.monotonic()
            self._board.resign(_TORCH_ASKER)
        elif (seconds := time.monotonic() - start) >= REPORT_SECONDS:
            self._torch_wait = number, float("inf")  # it is reported once
            self._board.in_background(lambda: self._report(_TORCH_ASKER, call, seconds))

    # These run in the lifelines' thread, since the board's blocks if the store's host has vanished.

    def _guard(self, lifelines: Lifelines) -> None:
        now, run = time.monotonic(), self._team.run
        # A rank that waits for others to enter a save is not saving, or one that is stuck would never be named.
        waits_for_others = self._team.control.is_waiting and now - self._last_wait_time < 4 * POLL_SECONDS
        if not waits_for_others and is_saving():
            self._saved_at = now
        if self.is_retired:
            return
        if lifelines.gone:
            self._death_time = min(self._death_time, now)
        if now - self._death_time > _OBITUARY_SECONDS:
            self._note(self._team.faults, describe_gone(sorted(lifelines.gone)))
        if run is None:
            return
        lifelines.allow_silence(silence_within(run.grace_period))
        if run.ends_together and not self._board.reachable and not self._has_noticed:
            self._note(self._team.faults, STORE_IS_GONE)
        if (fault := self._fault) is None:
            return
        if run.device.type == "cuda":
            self._guard_device(fault, run.device, is_overdue=now - self._fault_time > GRACE_SECONDS)
        spared_until = min(max(self._fault_time, self._saved_at), self._fault_time + run.timeout)
        if not self._has_noticed and now - spared_until > GRACE_SECONDS:
            self._end_process()

    def _guard_device(self, fault: str, device: torch.device, is_overdue: bool) -> None:
        """The host may be blocked, also in a callback that has heard of the error, and an abort can hang too."""
        aborter = self._aborter
        if aborter.launched is None and is_overdue and self._has_noticed:
            self._board.in_background(self.free_device)
        elif aborter.launched is None:
            self._board.in_background(partial(aborter.unblock, fault, device, GRACE_SECONDS / 4))
        if (start := aborter.aborting_since) is not None and time.monotonic() - start > REPORT_SECONDS:
            self._end_process()

    def _end_process(self) -> NoReturn:
        stack = format_stacks(working_frames(), limit=8)
        print(f"RankError: Rank {self._rank} is ended: {self._fault}\nIt was at:\n{stack}", file=sys.stderr, flush=True)
        os._exit(1)


def check_world(team: "Team") -> None:
    """A run's faults are announced to all ranks, so a wait in a subgroup must look there too."""
    monitor = team.world.monitor
    if team.world is not team and monitor is not None:
        monitor.check()


def describe_gone(ranks: Sequence[int]) -> str:
    if len(ranks) > 1:
        return f"{name_ranks(ranks)} have exited, were killed or cannot be reached."
    return f"{name_ranks(ranks) or 'a rank'} has exited, was killed or cannot be reached."
