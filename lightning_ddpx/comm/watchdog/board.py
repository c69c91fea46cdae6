"""A notice board in the process group's store, which works while the ranks' main threads do not."""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

from lightning_ddpx.comm.transports.base import POLL_SECONDS


class Board:
    """Any rank can post a notice. A thread on each rank reads it and leaves `answer(notice)` for the poster."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, answer: Callable[[Any], Any], tick: Callable[[], None]
    ) -> None:
        self.reachable = True
        self._store: dist.Store | None = store
        self._rank, self._size = rank, size
        self._answer, self._tick = answer, tick
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._read, args=[store], name="ddpx-monitor", daemon=True)
        self._thread.start()

    def post(self, notice: Any, seconds: float, skip: frozenset[int] = frozenset()) -> dict[int, Any]:
        """The answers that arrive within `seconds`, by rank. Ranks in `skip` are not waited for."""
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + seconds

        def collect(store: dist.Store) -> None:
            with self._using_store():
                number = store.add("notices", 1)
                store.set(f"notice/{number}", pickle.dumps(notice))  # type: ignore[arg-type]
                missing = set(range(self._size)) - skip
                while missing and time.monotonic() < deadline:
                    time.sleep(0.02)
                    if not self.reachable:  # the store is about to go
                        return
                    for rank in sorted(missing):
                        key = f"answer/{number}/{rank}"
                        if store.check([key]):
                            answers[rank] = pickle.loads(store.get(key))
                            missing.remove(rank)
                        elif store.check([f"left/{rank}"]):
                            missing.remove(rank)

        if self.reachable and (store := self._store) is not None:
            run_within(seconds + 0.5, partial(collect, store))
        return dict(sorted(answers.copy().items()))

    def in_background(self, work: Callable[[], None]) -> None:
        """For `tick`, which cannot wait for answers in the thread that gives them."""
        run_within(0, work)

    def disconnect(self) -> None:
        """Use the store no more, because it is about to go."""
        self.reachable = False

    def stop(self) -> None:
        """Also lets go of the store, whose server lives as long as anyone in its process holds it."""
        self._store = None
        self._stopped.set()
        if threading.current_thread() is not self._thread:  # a group can be freed in any thread
            self._thread.join(1)

    def _read(self, store: dist.Store) -> None:
        number = 1
        while not self._stopped.wait(POLL_SECONDS):
            with self._using_store():
                while self.reachable and store.check([f"notice/{number}"]):
                    answer = self._answer(pickle.loads(store.get(f"notice/{number}")))
                    store.set(f"answer/{number}/{self._rank}", pickle.dumps(answer))  # type: ignore[arg-type]
                    number += 1
            self._tick()
        if self.reachable:
            with self._using_store():
                store.set(f"left/{self._rank}", "")

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self.reachable = False


def run_within(seconds: float, work: Callable[[], None]) -> None:
    """For what may block for ever, as a store call does while the network is down. Its thread can be left behind."""
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread while it exits
        work()
    else:
        thread.join(seconds)
