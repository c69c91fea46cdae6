"""A notice board in the process group's store, which works while the ranks' main threads do not."""

import contextlib
import math
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_ddpx.comm.transports.base import POLL_SECONDS

_MISSING = "-"  # no pickle is this short
_KEPT_SECONDS = 3.0  # how long an answer stays in the store. Those who asked read it within a few milliseconds


class _Answer(NamedTuple):
    number: int  # of the last post that the rank has seen
    content: Any = None
    has_left: bool = False


class Board:
    """Any rank can post. A thread on each rank then passes the new notices to `hear`, and leaves `answer()`.

    A rank has one answer in the store, however many have posted, and takes it out again.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        hear: Callable[[Any], None],
        answer: Callable[[], Any],
        tick: Callable[[], None],
    ) -> None:
        self.reachable = True
        self._store: dist.Store | None = store
        self._rank, self._size = rank, size
        self._hear, self._answer, self._tick = hear, answer, tick
        self._roles: set[str] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._read, args=[store], name="ddpx-monitor", daemon=True)
        self._thread.start()

    def post(self, notice: Any, seconds: float, skip: frozenset[int] = frozenset()) -> dict[int, Any]:
        """The answers that arrive within `seconds`, by rank. Ranks in `skip` are not waited for.

        With None for the notice, it only asks for answers.
        """
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + seconds

        def collect(store: dist.Store) -> None:
            if notice is not None:
                store.set(f"notice/{store.add('notices', 1)}", pickle.dumps(notice))  # type: ignore[arg-type]
            number = store.add("posts", 1)
            missing = set(range(self._size)) - skip
            while missing and time.monotonic() < deadline:
                time.sleep(0.02)
                if not self.reachable:  # the store is about to go
                    return
                for rank in sorted(missing):
                    answer = load(store, f"answer/{rank}") or _Answer(0)
                    if answer.number >= number and answer.content is not None:
                        answers[rank] = answer.content
                    if answer.number >= number or answer.has_left:
                        missing.remove(rank)

        self._use_store_within(seconds + 0.5, collect)
        return dict(sorted(answers.copy().items()))

    def claim(self, role: str, seconds: float) -> bool:
        """False if another rank has this role, which it keeps until it resigns."""
        holders = []

        def try_for_it(store: dist.Store) -> None:
            holders.append(int(store.compare_set(f"role/{role}", "", str(self._rank))))
            if holders == [self._rank]:
                self._roles.add(role)

        self._use_store_within(seconds, try_for_it)
        return holders in ([], [self._rank])

    def resign(self, role: str) -> None:
        """For `tick`."""
        if role in self._roles and self.reachable and (store := self._store) is not None:
            self._roles.remove(role)
            with self._using_store():
                store.delete_key(f"role/{role}")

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
        key, last, notices, answered_at = f"answer/{self._rank}", _Answer(0), 0, math.inf
        while not self._stopped.wait(POLL_SECONDS):
            with self._using_store():
                if self.reachable and (posts := store.add("posts", 0)) > last.number:
                    while self.reachable and (notice := load(store, f"notice/{notices + 1}")) is not None:
                        self._hear(notice)
                        notices += 1
                    last, answered_at = _Answer(posts, self._answer() if self.reachable else None), time.monotonic()
                    store.set(key, pickle.dumps(last))  # type: ignore[arg-type]
                elif self.reachable and time.monotonic() - answered_at > _KEPT_SECONDS:
                    answered_at = math.inf
                    store.delete_key(key)
            self._tick()
        if self.reachable:
            with self._using_store():
                store.set(key, pickle.dumps(last._replace(has_left=True)))  # type: ignore[arg-type]

    def _use_store_within(self, seconds: float, work: Callable[[dist.Store], None]) -> None:
        if self.reachable and (store := self._store) is not None:
            run_within(seconds, partial(self._using_store()(work), store))

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self.reachable = False


def load(store: dist.Store, key: str) -> Any:
    """None if it is missing. `get` would wait for it, also if it has been deleted since a check."""
    data = store.compare_set(key, _MISSING, _MISSING)
    return pickle.loads(data) if len(data) > len(_MISSING) else None


def run_within(seconds: float, work: Callable[[], None]) -> None:
    """For what may block for ever, as a store call does while the network is down. Its thread can be left behind."""
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread while it exits
        work()
    else:
        thread.join(seconds)
