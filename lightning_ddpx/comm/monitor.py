"""Watches a rank's waits, and makes a fault anywhere end the job everywhere, with its cause."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from lightning_ddpx.comm.board import Board
from lightning_ddpx.comm.mesh import POLL_SECONDS
from lightning_ddpx.comm.reports import (
    RankError,
    Status,
    describe_stall,
    find_lone_collective,
    main_frame,
    name_ranks,
    torch_collective,
)

log = logging.getLogger("lightning_ddpx")

REPORT_SECONDS = 60.0  # a wait this long is reported, with the late rank's stack
CHECK_SECONDS = 3.0  # how often a wait is checked for being a deadlock
ANSWER_SECONDS = 2.0  # a living rank answers within this
GRACE_SECONDS = 8.0  # what a busy rank gets to notice a fault, or to finish its step after SIGTERM


class Monitor:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, torch_calls: Callable[[], int]) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.call = "the first collective call"
        self.rounds = 0
        self.fault: str | None = None
        # While a job is guarded, a rank that does not notice a fault by itself is ended.
        self.guarded = False
        self.terminated_at: float | None = None
        self._torch_calls = torch_calls
        self._fault_time = self._last_wait_time = self._waited = self._next_check = 0.0
        self._torch_wait = (0, 0.0)
        self._reported = False
        self._suspect: tuple[int, int] | None = None
        self._board = Board(store, rank, size, self._answer, self._tick)

    def check(self) -> None:
        if self.fault is not None:
            self.guarded = False
            raise RankError(f"Rank {self.rank} stops in {self.call}: {self.fault}")

    def waited(self, seconds: float) -> None:
        """Called a few times a second while this rank waits for others."""
        if seconds < self._waited or time.monotonic() - self._last_wait_time > 2 * ANSWER_SECONDS:
            self._next_check, self._reported, self._suspect = CHECK_SECONDS, False, None
        self._waited, self._last_wait_time = seconds, time.monotonic()
        self.check()
        if seconds >= self.timeout:
            self.fail(f"the timeout of {self.timeout:g} s has passed. {self._stall(self.call, seconds)[0]}")
        if self.terminated_at is not None and min(seconds, time.monotonic() - self.terminated_at) > GRACE_SECONDS:
            self.fail(f"SIGTERM was received. {self._stall(self.call, seconds)[0]}")
        if seconds >= REPORT_SECONDS and not self._reported:
            self._reported = True
            self._report(self.call, seconds)
        elif seconds >= self._next_check:
            # Ever more rarely, so that a long healthy wait of many ranks does not load the store.
            self._next_check = seconds + (POLL_SECONDS if self._check_deadlock() else seconds)

    def lost(self, rank: int | None) -> NoReturn:
        """A connection has closed. gloo does not say whose."""
        # If the rank left because of a fault, its notice is the better message, and this gives it time to arrive.
        answers = self._board.post(("roll call", None), ANSWER_SECONDS, frozenset([] if rank is None else [rank]))
        self.check()
        if rank is not None:
            gone = [rank]
        elif self._board.reachable and answers:
            gone = [other for other in range(self.size) if other not in answers]
        else:
            gone = [0] if self.rank != 0 else []  # the store lives in rank 0, or on its host
        self.fail(f"{name_ranks(gone) or 'a rank'} has exited, was killed or cannot be reached.", frozenset(gone))

    def fail(self, fault: str, gone: frozenset[int] = frozenset()) -> NoReturn:
        self.announce(fault, gone)
        raise RankError(f"Rank {self.rank} stops in {self.call}: {fault}")

    def announce(self, fault: str, gone: frozenset[int] = frozenset()) -> None:
        """Tell every rank why the job ends, unless they have been told."""
        self.guarded = False
        if self.fault is None:
            self._note(fault)
            self._board.post(("fault", fault), ANSWER_SECONDS, gone)

    def outlive_rank_zero(self) -> None:
        """After a fault, wait while rank 0 winds up: launchers kill every rank as soon as one has exited."""
        deadline = time.monotonic() + self.timeout
        while self.rank != 0 and time.monotonic() < deadline:
            if 0 not in self._board.post(("roll call", None), ANSWER_SECONDS, frozenset(range(1, self.size))):
                return

    def close(self) -> None:
        self.guarded = False
        if self.rank == 0:  # the store may go with this process, and torch is loud about reading a store that has gone
            self._board.post(("closing", None), 3 * POLL_SECONDS, frozenset([0]))
        self._board.stop()

    def _note(self, fault: str) -> None:
        if self.fault is None:
            self._fault_time, self.fault = time.monotonic(), fault

    def _answer(self, notice: tuple[str, str]) -> Status | None:
        kind, text = notice
        if kind == "roll call":
            frame = main_frame()
            waiting = time.monotonic() - self._last_wait_time < 2 * ANSWER_SECONDS
            stack = "".join(traceback.format_stack(frame, limit=20))
            return Status(self.rounds, waiting, torch_collective(frame), self._torch_calls(), stack)
        if kind == "fault":
            self._note(text)
        elif self.rank != 0:
            self._board.disconnect()
        return None

    def _tick(self) -> None:
        """Runs in the board's thread."""
        if not self.guarded:
            return
        if not self._board.reachable:
            self._note("rank 0, or the launcher that holds the job's store, has exited or was killed.")
        if self.fault is not None and time.monotonic() - self._fault_time > GRACE_SECONDS:
            stack = "".join(traceback.format_stack(main_frame(), limit=8))
            print(
                f"RankError: Rank {self.rank} is ended: {self.fault}\nIt was at:\n{stack}", file=sys.stderr, flush=True
            )
            os._exit(1)
        call, number = torch_collective(main_frame()), self._torch_calls()
        if call is None or number != self._torch_wait[0]:
            self._torch_wait = number, time.monotonic()
        elif (seconds := time.monotonic() - self._torch_wait[1]) >= REPORT_SECONDS:
            self._torch_wait = number, float("inf")
            self._board.in_background(lambda: self._report(call, seconds))

    def _stall(self, call: str, seconds: float) -> tuple[str, dict[int, Status]]:
        answers = self._board.post(("roll call", None), ANSWER_SECONDS)
        return describe_stall(self.rank, call, seconds, self.size, answers), answers

    def _report(self, call: str, seconds: float) -> None:
        report, answers = self._stall(call, seconds)
        if not any(rank < self.rank and status.waiting for rank, status in answers.items()):  # one report is enough
            log.warning(f"{report}\nThe job goes on, and ends if this wait reaches the timeout of {self.timeout:g} s.")

    def _check_deadlock(self) -> bool:
        """Whether a rank seems to be alone in a torch.distributed call. Seen there twice, it is."""
        answers = self._board.post(("roll call", None), ANSWER_SECONDS)
        rank = find_lone_collective(self.rank, answers)
        suspect = None if rank is None else (rank, answers[rank].torch_calls)
        if rank is not None and suspect == self._suspect:
            self.fail(
                f"rank {rank} has entered {answers[rank].torch_call}, but rank {self.rank} has not. "
                f"Python stack of rank {rank}:\n{answers[rank].stack}"
            )
        self._suspect = suspect
        return suspect is not None
