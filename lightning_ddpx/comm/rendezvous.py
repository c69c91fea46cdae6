"""Brings the ranks together for torch's rendezvous, which would wait in silence for one that has died.

Until the ranks are connected, each counts its pulse in the store, and rank 0 keeps a bulletin there of who is missing.
"""

import logging
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from lightning_ddpx.comm.reports import RankError, name_ranks
from lightning_ddpx.comm.watchdog import monitor
from lightning_ddpx.comm.watchdog.board import load

log = logging.getLogger("lightning_ddpx")

SIGTERM = "SIGTERM was received before the ranks had met."
TERMINATED_STATUS = 143  # what a shell reports of a process that SIGTERM has ended
_BULLETIN = "ddpx/bulletin"
_TELLING_SECONDS = 5.0  # how long a rank that knows of a fault tries to reach the others


class EarlySigterm(RankError):
    """Some rank has received it, and none has begun a run."""


class _Bulletin(NamedTuple):
    start: int  # numbers the rendezvous, since torchrun keeps one store for all restarts
    pulse: int
    missing: str  # empty once all have come
    fault: str | None


class Rendezvous:
    """Call `gather`, connect through the store that it returns, and then `close`.

    Args:
        silent_seconds: A rank that has come, and then gives no sign for this long, counts as dead.
        find_fault: What only this rank can know, such as the exit of a process that it has launched.
    """

    def __init__(
        self, rank: int, size: int, timeout: float, silent_seconds: float, find_fault: Callable[[], str | None]
    ) -> None:
        self.has_sigterm = False  # for a handler to set. Once all have come, it is the caller's to pass on
        self._rank, self._size, self._timeout, self._find_fault = rank, size, timeout, find_fault
        self._pause = max(0.02, size / 2000)  # so that many ranks do not load the store
        # Silence is counted in this rank's own turns, so a job that is suspended as a whole survives.
        self._silent_turns = silent_seconds / self._pause
        self._bulletin = _Bulletin(0, 0, "rank 0" if rank else "the others", None)
        self._own_fault: str | None = None
        self._fault: str | None = None  # which the others know too, or cannot be told of
        self._turns = 0
        self._is_over = threading.Event()
        self._thread: threading.Thread | None = None
        self._began, self._report_at = time.monotonic(), monitor.REPORT_SECONDS

    def gather(self, host: str, port: int) -> dist.Store:
        """Once all ranks have come, a part of the store that no earlier start has used."""
        if self._rank != 0:  # torch would wait for the server where no signal is handled
            self._wait_until(lambda: _is_listening(host, port))
        url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        # In rank 0 this starts the server, unless the launcher has. With a size of one, it waits for nobody.
        store, _, _ = next(dist.rendezvous(url, self._rank, 1, timeout=timedelta(seconds=self._timeout)))
        self._thread = threading.Thread(target=self._attend, args=[store.clone()], name="ddpx-start", daemon=True)
        self._thread.start()
        self._wait_until(lambda: not self._bulletin.missing)
        return dist.PrefixStore(f"ddpx/start {self._bulletin.start}", store)

    def close(self, fault: str | None = None) -> None:
        """With a fault, the others are told of it."""
        self._own_fault = self._own_fault or fault
        self._is_over.set()
        if self._thread is not None:
            self._thread.join(monitor.ANSWER_SECONDS + 3 * self._pause)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        turns, same_for, give_up_at = self._turns, 0, None
        while self._fault is None and not is_ready():
            time.sleep(self._pause)
            if (fault := self._look_for_fault()) is not None:
                give_up_at = give_up_at or time.monotonic() + _TELLING_SECONDS
                if time.monotonic() > give_up_at:
                    self._fault = fault
            turns, same_for = self._turns, same_for + 1 if self._turns == turns and self._thread else 0
            if same_for > self._silent_turns:  # the thread is blocked on a host that has gone
                self._fault = monitor.STORE_IS_GONE
            self._report_wait()
        if self._fault is not None:
            kind = EarlySigterm if self._fault == SIGTERM else RankError
            raise kind(f"Rank {self._rank} cannot start: {self._fault}")

    def _report_wait(self) -> None:
        seconds, missing = time.monotonic() - self._began, self._bulletin.missing
        report = f"Rank {self._rank} has waited {seconds:.0f} s for {missing} to start."
        if missing and seconds >= self._timeout:
            self._own_fault = self._own_fault or report
        elif missing and seconds >= self._report_at:
            log.warning(f"{report} It gives up after {self._timeout:g} s.")
            self._report_at = self._timeout

    def _look_for_fault(self) -> str | None:
        if self._own_fault is None:
            self._own_fault = SIGTERM if self.has_sigterm and self._bulletin.missing else self._find_fault()
        return self._own_fault

    # These run in the thread.

    def _attend(self, store: dist.Store) -> None:
        try:
            self._fault = self._lead(store) if self._rank == 0 else self._follow(store)
        except RuntimeError:
            self._fault = self._own_fault or monitor.STORE_IS_GONE
        # The main thread may be inside torch, where nothing would wake it.
        if self._fault is not None and not self._is_over.wait(monitor.ANSWER_SECONDS):
            print(f"RankError: Rank {self._rank} cannot start: {self._fault}", file=sys.stderr, flush=True)
            os._exit(TERMINATED_STATUS if self._fault == SIGTERM else 1)

    def _lead(self, store: dist.Store) -> str | None:
        start = store.add("ddpx/starts", 1)
        part = dist.PrefixStore(f"ddpx/start {start}", store)
        pulses = {rank: _Pulse() for rank in range(1, self._size)}
        fault = None
        while fault is None and self._goes_on():
            for rank, pulse in pulses.items():
                pulse.take(part.add(f"pulse/{rank}", 0))
            silent = [rank for rank, pulse in pulses.items() if pulse.count and pulse.same_for > self._silent_turns]
            fault = self._look_for_fault() or load(part, "fault") or (_describe_silent(silent) if silent else None)
            missing = name_ranks(rank for rank, pulse in pulses.items() if not pulse.count)
            self._publish(store, _Bulletin(start, self._turns, missing or ("all" if fault else ""), fault))
        if fault is not None:  # the store goes with this rank, so the others need the time to read it
            for turn in range(int(0.5 / self._pause) + 3):
                time.sleep(self._pause)
                self._publish(store, self._bulletin._replace(pulse=-turn))
        return fault

    def _publish(self, store: dist.Store, bulletin: _Bulletin) -> None:
        store.set(_BULLETIN, pickle.dumps(bulletin))  # type: ignore[arg-type]
        self._bulletin = bulletin

    def _follow(self, store: dist.Store) -> str | None:
        stale, pulse = load(store, _BULLETIN), _Pulse()
        while self._goes_on():
            bulletin = load(store, _BULLETIN)
            if bulletin == stale:  # only a change shows that it is not from before a restart
                if self._is_over.is_set():
                    break
                continue
            part = dist.PrefixStore(f"ddpx/start {bulletin.start}", store)
            if bulletin.fault is not None:
                return bulletin.fault
            if (fault := self._look_for_fault()) is not None:
                part.set("fault", pickle.dumps(fault))  # type: ignore[arg-type]
                return fault
            part.add(f"pulse/{self._rank}", 1)
            self._bulletin = bulletin
            pulse.take(bulletin.pulse)
            if pulse.same_for > self._silent_turns:
                return _describe_silent([0])
        return None

    def _goes_on(self) -> bool:
        self._turns += 1
        return not self._is_over.wait(self._pause) or self._own_fault is not None


class _Pulse:
    count = same_for = 0

    def take(self, count: int) -> None:
        self.count, self.same_for = count, self.same_for + 1 if count == self.count else 0


def _describe_silent(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} came, but fell silent before the ranks had met."


def _is_listening(host: str, port: int) -> bool:
    try:
        with socket.create_connection((host, port), timeout=1) as probe:
            return probe.getsockname() != probe.getpeername()  # TCP lets a socket connect to itself
    except OSError:
        return False
