"""A loader's workers live exactly as long as their rank wants them.

Schedulers signal every process of a job. A worker that died of that would fail its rank before the ranks had saved.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from typing import Any

from lightning_ddpx._torch import is_loader_iterator, terminate_with

_POLL_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def shielding_workers(requeue_signal: int | None = None) -> Iterator[None]:
    """Workers that start in here ignore SIGTERM and the requeue signal, heed `terminate()`, and end with the rank.

    A loader may be nested in any object and may name any start method, but all of them come by `BaseProcess.start`.
    """
    if sys.platform != "linux":
        yield
        return
    signals = {signal.SIGTERM, signal.SIGUSR1, requeue_signal or signal.SIGUSR1, signal.SIGRTMAX}
    plain_start = BaseProcess.start

    def start(process: BaseProcess) -> None:
        if not is_loader_iterator(sys._getframe(1).f_locals.get("self")):
            return plain_start(process)
        with _shielded(process, signals):
            plain_start(process)
        return terminate_with(process, signal.SIGRTMAX)  # the rank may also send SIGTERM to its whole process group

    BaseProcess.start = start  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        BaseProcess.start = plain_start  # type: ignore[method-assign]


@contextlib.contextmanager
def _shielded(worker: BaseProcess, signals: set[int]) -> Iterator[None]:
    """Around its start. It inherits the blocked signals, so there is no instant at which they could kill it."""
    is_child = not _comes_from_server(worker)
    if not is_child:
        forkserver.ensure_running()  # or the server would hand the blocked signals to all that it ever starts
    from_main_thread = threading.current_thread() is threading.main_thread()
    vars(worker)["run"] = partial(_run, worker, signals, os.getpid(), is_child, from_main_thread)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        del vars(worker)["run"]
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _comes_from_server(worker: BaseProcess) -> bool:
    if type(worker) is multiprocessing.Process:
        return multiprocessing.get_start_method() == "forkserver"
    return isinstance(worker, multiprocessing.get_context("forkserver").Process)


# These run in the worker.


def _run(worker: BaseProcess, signals: set[int], rank_pid: int, is_child: bool, from_main_thread: bool) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    if is_child and from_main_thread:  # it needs no GIL, but it fires as soon as the parent's *thread* has ended
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_watch, args=(signals, rank_pid, is_child), name="ddpx-worker", daemon=True).start()
    subprocess.Popen.send_signal = _killing(subprocess.Popen.send_signal)  # type: ignore[method-assign, assignment]
    type(worker).run(worker)


def _killing(send: Callable[[Any, int], None]) -> Callable[[Any, int], None]:
    """A data set's programs inherit the blocked signals, which they need too. `terminate()` must still end them."""
    return lambda program, number: send(program, signal.SIGKILL if number == signal.SIGTERM else number)


def _watch(signals: set[int], rank_pid: int, is_child: bool) -> None:
    """torch's own watch runs only between batches, and a worker that has seen it may block on a full pipe."""
    rank = multiprocessing.parent_process()
    assert rank is not None
    while os.getppid() == rank_pid if is_child else rank.is_alive():
        received = signal.sigtimedwait(signals, _POLL_SECONDS)
        if received is not None and received.si_signo == signal.SIGRTMAX:
            break
    os._exit(0)  # as torch's handler does. Any other status would raise an error in the rank
