"""A notice board in the process group's store, which works while the ranks' main threads do not."""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from lightning_ddpx.comm.mesh import POLL_SECONDS


class Board:
    """Any rank can post a notice. A thread on each rank reads it and leaves `answer(notice)` for the poster."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, answer: Callable[[Any], Any], tick: Callable[[], None]
    ) -> None:
        self.reachable = True
        self._store, self._rank, self._size = store, rank, size
        self._answer, self._tick = answer, tick
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._read, name="ddpx-monitor", daemon=True)
        self._thread.start()

    def post(self, notice: Any, seconds: float, skip: frozenset[int] = frozenset()) -> dict[int, Any]:
        """The answers that arrive within `seconds`, by rank. Ranks in `skip` are not waited for."""
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + seconds

        def collect() -> None:
            with self._using_store():
                number = self._store.add("notices", 1)
                self._store.set(f"notice/{number}", pickle.dumps(notice))  # type: ignore[arg-type]
                missing = set(range(self._size)) - skip
                while missing and time.monotonic() < deadline:
                    time.sleep(0.02)
                    for rank in sorted(missing):
                        if self._store.check([key := f"answer/{number}/{rank}"]):
                            answers[rank] = pickle.loads(self._store.get(key))
                            missing.remove(rank)
                        elif self._store.check([f"left/{rank}"]):
                            missing.remove(rank)

        if self.reachable and not self._stopped.is_set():
            _within(seconds + 0.5, collect)
        return dict(sorted(answers.copy().items()))

    def in_background(self, work: Callable[[], None]) -> None:
        """For `tick`, which cannot wait for answers in the thread that gives them."""
        _within(0, work)

    def disconnect(self) -> None:
        """Use the store no more, because it is about to go."""
        self.reachable = False

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def _read(self) -> None:
        number = 1
        while not self._stopped.wait(POLL_SECONDS):
            with self._using_store():
                while self.reachable and self._store.check([f"notice/{number}"]):
                    answer = self._answer(pickle.loads(self._store.get(f"notice/{number}")))
                    self._store.set(f"answer/{number}/{self._rank}", pickle.dumps(answer))  # type: ignore[arg-type]
                    number += 1
            self._tick()
        if self.reachable:
            with self._using_store():
                self._store.set(f"left/{self._rank}", "")

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self.reachable = False


def _within(seconds: float, work: Callable[[], None]) -> None:
    """A store call blocks for as long as the network is down, so it gets a thread that can be left behind."""
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread while it exits
        work()
    else:
        thread.join(seconds)
