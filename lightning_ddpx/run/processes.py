"""Sees to it that no rank outlives its job."""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.watchdog import monitor

_LAUNCHER_PID = "LIGHTNING_DDPX_LAUNCHER_PID"


@contextlib.contextmanager
def launching_ranks() -> Iterator[None]:
    os.environ[_LAUNCHER_PID] = str(os.getpid())
    try:
        yield
    finally:
        del os.environ[_LAUNCHER_PID]


@contextlib.contextmanager
def ending_with_launcher() -> Iterator[None]:
    """Until the ranks have met, nothing else would tell this one that the rank that launched it has died."""
    parent, met = int(os.environ.pop(_LAUNCHER_PID, 0)), threading.Event()

    def watch() -> None:
        while not met.wait(0.25):
            if os.getppid() != parent:
                print("RankError: rank 0 of this machine exited before the ranks had met.", file=sys.stderr, flush=True)
                os._exit(1)

    if parent:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        met.set()


def end_ranks(ranks: list[Any]) -> None:
    """After a failure. Under spawn and fork the job is over. Otherwise the script may yet catch the error."""
    for process in ranks:
        if not isinstance(process, subprocess.Popen):
            process.kill()
    atexit.register(_reap, [process for process in ranks if isinstance(process, subprocess.Popen)])


def forgive_ranks() -> None:
    """A new run has begun, so the last failure was handled."""
    atexit.unregister(_reap)


def describe_failure(rank: int, error: BaseException) -> str:
    """With the place, since a launcher may kill the rank before it has printed its own traceback."""
    if isinstance(error, RankError):
        return str(error)
    place = "".join(traceback.format_tb(error.__traceback__, limit=-3)).rstrip()
    return f"rank {rank} raised {type(error).__name__}: {error}\n{place}"


def _reap(ranks: list[subprocess.Popen]) -> None:
    """Ranks end by themselves, unless they are stopped or hold the GIL."""
    deadline = time.monotonic() + monitor.GRACE_SECONDS + 1
    for process in ranks:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
