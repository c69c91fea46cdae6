"""Follows the global generators of a loader's workers, so that new workers can go on with their random numbers.

A worker's state travels beside its batch, and is taken off when the batch is unpickled. So no code ever sees it.
"""

import contextlib
import itertools
import os
import pickle
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_ddpx.data.randomness import RandomState, pack, unpack
from lightning_ddpx.run.patches import Double, assigned
from lightning_ddpx.run.resume.streams import forget_after_one_pass

_LIVING: "weakref.WeakValueDictionary[int, Workers]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Workers:
    """One set of them. Batch k of a pass over a map-style data set comes from worker k modulo their number.

    Args:
        states: Those to start from, by worker. None unless they resume.
    """

    def __init__(self, loader: DataLoader, states: Mapping[int, Any] | None = None) -> None:
        self.states = dict(states or {})  # after the last batch that was taken. Replaced, and never changed
        self.have_drawn = bool(states)
        self._may_keep_state = states is not None and loader.persistent_workers
        self._loader, self._number = loader, next(_NUMBERS)
        self._reports: defaultdict[int, deque[bytes | None]] = defaultdict(deque)
        _LIVING[self._number] = self

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Workers that start in here are followed."""
        loader = self._loader
        inside = _InWorker(self._number, loader.worker_init_fn, self.states, self._may_keep_state)
        collate = _Collate(loader.collate_fn, inside)
        with assigned(loader, "collate_fn", collate), assigned(loader, "worker_init_fn", inside.start):
            yield

    def take(self, batch: int) -> None:
        worker = batch % self._loader.num_workers
        if self._reports[worker] and (state := self._reports[worker].popleft()) is not None:
            self.states = self.states | {worker: pickle.loads(state)}

    def take_all(self) -> None:
        for worker, reports in list(self._reports.items()):
            while reports:
                self.take(worker)

    def hear(self, worker: int, state: bytes | None) -> None:
        self.have_drawn |= state is not None
        self._reports[worker].append(state)


class _Collate(Double):
    """Takes the place of `collate_fn`, which is the last thing to run for a batch."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.ddpx_helper.report(self.ddpx_original(*args, **kwargs))


class _InWorker:
    def __init__(self, number: int, init: Callable | None, states: Mapping[int, Any], may_keep_state: bool) -> None:
        self.number, self.init, self.states, self.may_keep_state = number, init, states, may_keep_state
        self.rank_pid, self.worker, self.last = os.getpid(), 0, None

    def start(self, worker: int) -> None:
        if self.init is not None:
            self.init(worker)
        stream = getattr(get_worker_info(), "dataset", None)
        if self.may_keep_state and isinstance(stream, IterableDataset) and hasattr(type(stream), "load_state_dict"):
            forget_after_one_pass(stream)
        if worker in self.states and os.getpid() != self.rank_pid:
            RandomState(*unpack(self.states[worker])).restore()
        self.worker, self.last = worker, pack(RandomState.current())

    def report(self, batch: Any) -> Any:
        if os.getpid() == self.rank_pid:  # a subclass's workers may be threads
            return batch
        before, self.last = self.last, pack(RandomState.current())
        return _Report(self.number, self.worker, None if self.last == before else pickle.dumps(self.last), batch)


class _Report:
    def __init__(self, *content: Any) -> None:
        self.content = content

    def __reduce__(self) -> tuple:
        return _receive, self.content


def _receive(number: int, worker: int, state: bytes | None, batch: Any) -> Any:
    if (workers := _LIVING.get(number)) is not None:
        workers.hear(worker, state)
    return batch
