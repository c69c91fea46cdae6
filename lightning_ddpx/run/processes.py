"""Sees to it that no rank outlives its job, and that none is ended while it saves."""

import atexit
import contextlib
import logging
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from lightning_ddpx.comm import rendezvous
from lightning_ddpx.comm.groups import world_team
from lightning_ddpx.comm.reports import RankError, is_saving
from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transports.base import POLL_SECONDS
from lightning_ddpx.comm.watchdog import monitor

log = logging.getLogger("lightning_ddpx")

_LAUNCHER_PID = "LIGHTNING_DDPX_LAUNCHER_PID"


def status_after_sigterm() -> int:
    """The same on every rank: torchrun's agent would take ranks that exit with 0 for a job that is done."""
    return rendezvous.TERMINATED_STATUS


def is_from_sigterm(status: int | None) -> bool:
    return status in (status_after_sigterm(), -signal.SIGTERM)


@dataclass(frozen=True)
class _Handler:
    handle: Callable[[], None]
    before: Any

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.handle()
        if callable(self.before):
            self.before(number, frame)


@contextlib.contextmanager
def handling_sigterm(handle: Callable[[], None]) -> Iterator[None]:
    """A handler of the user's still runs. Only the main thread can set one, so in any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, _Handler(handle, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL))
    try:
        yield
    finally:
        stop_handling_sigterm()


def stop_handling_sigterm() -> None:
    """Also for a forked process that has inherited the handler."""
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, handler.before)


# Before the ranks have met


@contextlib.contextmanager
def launching_ranks() -> Iterator[None]:
    os.environ[_LAUNCHER_PID] = str(os.getpid())
    try:
        yield
    finally:
        del os.environ[_LAUNCHER_PID]


def watch_relatives(first_rank: int, children: Mapping[int, subprocess.Popen]) -> Callable[[], str | None]:
    """A function that says whether the rank that launched this one has exited, or one that this one launched."""
    parent = int(os.environ.pop(_LAUNCHER_PID, 0))

    def find_fault() -> str | None:
        if parent and os.getppid() != parent:
            return f"rank {first_rank}, which launched it, exited before the ranks had met."
        for rank, child in children.items():
            if (status := child.poll()) is not None:
                return rendezvous.SIGTERM if is_from_sigterm(status) else describe_early_exit(rank, status)
        return None

    return find_fault


def find_deserter(ranks: Sequence[BaseProcess], has_met: Sequence[int], is_over: threading.Event) -> int | None:
    """Under spawn and fork, the index of one that has exited before the ranks had met, if the job goes on."""
    while not all(has_met) and not is_over.wait(POLL_SECONDS):
        # Reading an exit code here could take it from the thread that joins them.
        ended = multiprocessing.connection.wait([process.sentinel for process in ranks], timeout=0)
        for index, process in enumerate(ranks):
            if process.sentinel in ended and not has_met[index]:
                return None if is_over.wait(monitor.ANSWER_SECONDS) else index
    return None


def describe_early_exit(rank: int, status: int) -> str:
    return f"{_describe_exit(rank, status)} before the ranks had met."


# After that


def observe(children: Mapping[int, subprocess.Popen], timeout: float) -> None:
    """From a thread, end the job if a rank has failed and this one, which launched it, does not end by itself."""
    threading.Thread(target=_observe, args=(children, timeout), name="ddpx-observer", daemon=True).start()


def end_ranks(ranks: list[Any]) -> None:
    """After a failure. Under spawn and fork the job is over. Otherwise the script may yet catch the error."""
    for process in ranks:
        if not isinstance(process, subprocess.Popen):
            process.kill()
    atexit.register(_reap, [process for process in ranks if isinstance(process, subprocess.Popen)])


def forgive_ranks() -> None:
    """A new run has begun, so the last failure was handled."""
    atexit.unregister(_reap)


def announce_failure(team: Team, error: BaseException) -> None:
    """Tell the other ranks why this one fails."""
    if (watcher := team.monitor) is not None:
        watcher.announce(describe_failure(team.rank, error))
        watcher.free_device()


def describe_failure(rank: int, error: BaseException) -> str:
    """With the place, since a launcher may kill the rank before it has printed its own traceback."""
    if isinstance(error, RankError):
        return str(error)
    place = "".join(traceback.format_tb(error.__traceback__, limit=-3)).rstrip()
    return f"rank {rank} raised {type(error).__name__}: {error}\n{place}"


def _describe_exit(rank: int, status: int) -> str:
    if status < 0:
        return f"rank {rank} was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"rank {rank} exited with status {status}"


def _observe(children: Mapping[int, subprocess.Popen], timeout: float) -> None:
    failed: list[int] = []
    while not failed:
        time.sleep(POLL_SECONDS)
        statuses = {rank: child.poll() for rank, child in children.items()}
        # After SIGTERM the ranks have stopped together, and this one may take its time.
        failed = [rank for rank, status in statuses.items() if status not in (None, 0, status_after_sigterm())]
        if not failed and None not in statuses.values():
            return
    status = children[failed[0]].returncode
    fault = f"{_describe_exit(failed[0], status)}."
    if status < 0 and not is_from_sigterm(status):  # it could not say so itself
        log.error(fault.capitalize())
    # During a run the monitor's guard comes first, since it can say more.
    _wait_out_saves(monitor.GRACE_SECONDS + monitor.ANSWER_SECONDS, timeout, until=lambda: False)
    print(f"RankError: The ranks of this machine are ended: {fault}", file=sys.stderr, flush=True)
    for child in children.values():
        child.kill()
    os._exit(status_after_sigterm() if is_from_sigterm(status) else 1)


def _reap(ranks: list[subprocess.Popen]) -> None:
    """Ranks end by themselves, unless they are stopped or hold the GIL."""

    def have_ended() -> bool:
        return all(process.poll() is not None for process in ranks)

    _wait_out_saves(monitor.GRACE_SECONDS + 1, world_team().timeout, have_ended)
    for process in ranks:
        process.kill()


def _wait_out_saves(seconds: float, timeout: float, until: Callable[[], bool]) -> None:
    """Until no rank has been saving for `seconds`."""
    began = saved_at = time.monotonic()
    while not until() and time.monotonic() - began < seconds + timeout:
        time.sleep(0.05)
        if is_saving():
            saved_at = time.monotonic()
        if time.monotonic() - saved_at > seconds:
            watcher = world_team().monitor
            if watcher is None or (saved_at := watcher.find_last_save()) < time.monotonic() - seconds:
                return
