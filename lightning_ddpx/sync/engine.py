"""The state of one gradient sync: which gradients have arrived, which buckets have left, and what remains."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transport import Wait
from lightning_ddpx.sync.bucket import Bucket, LoneBucket, travels_alone
from lightning_ddpx.sync.comm_hook import CommHook
from lightning_ddpx.sync.heap import keep_freed_memory
from lightning_ddpx.sync.plan import plan_buckets
from lightning_ddpx.sync.stragglers import average_straggler

# Smaller gradients are copied into their bucket together, in one call.
_ADOPT_NUMEL = 1 << 15
_GRAD, _IS_SPARSE = attrgetter("grad"), attrgetter("is_sparse")


class _Report(NamedTuple):
    """How a rank's gradients depart from the plan. Usually all empty, which keeps the message short."""

    absent: set[int]  # planned, but with no dense gradient
    stale: set[int]  # planned, but with nothing new since the last sync
    outside: dict[int, tuple[int, bool]]  # not in a bucket: how many sparse dimensions, and whether it is new
    order: list[int]  # of arrival, until the plan has been fitted to it


class Engine:
    """Buckets leave in one fixed order, and what does not fit the plan is settled at the end, by agreement.

    So the plan affects only speed: no graph, however it differs between ranks or steps, loses a gradient.
    """

    def __init__(self, team: Team, parameters: list[Tensor], plan: list[int], capacity: int, overlapped: bool) -> None:
        self.team, self.parameters = team, parameters
        self.buckets: list[Bucket] = []
        self.launched = 0
        self.comm_hook: CommHook | None = None
        # While set, only its owner is left with a parameter's mean gradient. The keys are the parameters' ids.
        self.owners: Mapping[int, int] | None = None
        self.never_used = set(range(len(parameters)))
        # The wrapper's hooks see every gradient. By hand, any gradient may be new.
        self.sees_all = False
        self.backward_started: Callable[[], None] = lambda: None
        self._name = f"set up in call {team.monitor.rounds}"
        self._capacity, self._overlapped = capacity, overlapped
        self._fresh = {index for index, parameter in enumerate(parameters) if parameter.grad is not None}
        self._arrived: dict[int, None] = {}
        self._waits: list[Wait] = []
        self._fitted = False
        self._lock = threading.RLock()  # autograd runs a thread for each device
        self._plan(plan)
        # Twice the gradients, since the heap has holes. It ends with the engine, should that never be closed.
        lone_bytes = sum(parameter.nbytes for parameter in parameters if travels_alone(parameter))
        self._free_heap = weakref.finalize(self, keep_freed_memory(2 * lone_bytes))
        # Only the newest engine of a team sends buckets early: two could interleave differently on each rank.
        team.overlap = self

    def accumulate(self, index: int) -> None:
        """A gradient has grown, and will be averaged in some later sync."""
        self._fresh.add(index)
        if index in self._large and (place := self._large[index])[0] >= self.launched:
            with self.team.meter.syncing(f"pack bucket {place[0]}", blocks=False):
                self.buckets[place[0]].adopt(place[1])

    def arrive(self, index: int) -> None:
        """A gradient has grown, probably for the last time before `finish`."""
        if not self._overlapped:
            self.accumulate(index)
            return
        with self._lock:
            self.accumulate(index)
            if index in self._arrived:
                return
            if not self._arrived:
                for bucket in self.buckets:
                    bucket.awaited = sum(parameter.requires_grad for parameter in bucket.parameters) or -1
            self._arrived[index] = None
            if index in self._homes and self.team.overlap is self:
                self.buckets[self._homes[index]].awaited -= 1
                while self.launched < len(self.buckets) and self.buckets[self.launched].awaited == 0:
                    self.launch_up_to(self.launched + 1)

    def launch_up_to(self, count: int) -> None:
        with self._lock:
            for position in range(self.launched, count):
                bucket = self._packed(position)
                bucket.take_gradients()
                self.launched += 1
                if self.comm_hook is None:
                    self._waits.append(bucket.transport.start_average([bucket.buffer], background=True))
                else:
                    self._waits.append(self.comm_hook.start(bucket, position, self.launched == len(self.buckets)))

    def finish(self) -> None:
        answers = self.team.exchange("the gradient sync", tuple(self._report()), self._name)
        reports = [_Report(*answer) for answer in answers]
        absent = set.intersection(*(report.absent for report in reports))
        stale = set.intersection(*(report.stale for report in reports))
        outside = {index for report in reports for index, (_, is_new) in report.outside.items() if is_new}
        mine = {index: self.parameters[index].grad for index in outside & reports[self.team.rank].outside.keys()}

        if self.comm_hook is not None and len(stale) < len(self._homes):  # a hook counts on seeing every bucket
            self.launch_up_to(len(self.buckets))
        waiting = range(self.launched, len(self.buckets))
        rest = [self._packed(position) for position in waiting if not stale.issuperset(self.buckets[position].indices)]
        for transport in dict.fromkeys(bucket.transport for bucket in rest):
            buffers = [bucket.buffer for bucket in rest if bucket.transport is transport]
            self._waits.append(transport.start_average(buffers, background=False))
        self._wait()
        for bucket in chain(self.buckets[: self.launched], rest):
            bucket.give_gradients(except_for=absent)
        self._reset()

        newcomers = []
        for index in sorted(outside):
            dims = {report.outside[index][0] for report in reports if index in report.outside}
            parameter, sparse_dims = self.parameters[index], dims.pop() if len(dims) == 1 else 0
            mean = average_straggler(self.team, parameter, mine.pop(index, None), sparse_dims)
            if index in self._homes and index not in absent:
                parameter.grad.add_(mean)  # type: ignore[union-attr]
            else:
                parameter.grad = mean
            if index not in self._homes and not sparse_dims:
                newcomers.append(index)
        if self.never_used:
            self.never_used -= outside | (self._homes.keys() - stale)
        self._refit(reports, absent, stale, newcomers)

    def abandon(self) -> None:
        self._wait()
        for bucket in self.buckets[: self.launched]:
            late = [parameter.grad for parameter in bucket.parameters]
            bucket.give_gradients(except_for=bucket.absent)
            for parameter, gradient in zip(bucket.parameters, late, strict=True):
                if gradient is not None and parameter.grad is not gradient:
                    parameter.grad.add_(gradient)  # type: ignore[union-attr]
        self._reset()

    def close(self) -> None:
        """Involves no other rank, since it also runs after one has failed."""
        for bucket in self.buckets:
            bucket.release()
        self.buckets, self.launched, self._waits = [], 0, []
        self._free_heap()
        if self.team.overlap is self:
            self.team.overlap = None

    def _packed(self, position: int) -> Bucket:
        bucket = self.buckets[position]
        with self.team.meter.syncing(f"pack bucket {position}", blocks=False):
            bucket.pack()
        bucket.address_to(self.owners)
        return bucket

    def _report(self) -> _Report:
        report = _Report(set(), set(), {}, [] if self._fitted else list(self._arrived))
        for bucket in self.buckets[: self.launched]:
            report.absent.update(bucket.absent)
        gradients = list(map(_GRAD, self.parameters))
        if not self.launched and len(self._fresh) == len(self._homes) == len(gradients):
            with contextlib.suppress(AttributeError):  # None
                if not any(map(_IS_SPARSE, gradients)):
                    return report  # all as planned, found without a loop in Python
        for index, gradient in enumerate(gradients):
            home = self._homes.get(index, -1)
            is_new = index in self._fresh or not self.sees_all
            if gradient is not None and (home < self.launched or gradient.is_sparse):
                report.outside[index] = gradient.sparse_dim() if gradient.is_sparse else 0, is_new or home >= 0
            if home >= self.launched and (gradient is None or gradient.is_sparse):
                report.absent.add(index)
            if home >= 0 and not is_new:
                report.stale.add(index)
        report.stale.update(report.absent)
        return report

    def _wait(self) -> None:
        while self._waits:
            self._waits.pop(0)()

    def _reset(self) -> None:
        self.launched = 0
        self._fresh.clear()
        self._arrived.clear()

    def _refit(self, reports: list[_Report], absent: set[int], stale: set[int], newcomers: list[int]) -> None:
        """After the first sync, drop what went unused and follow the order of arrival. Later, only add."""
        if not self._fitted and len(stale) < len(self._homes):
            self._fitted = True
            used = (self._homes.keys() - absent) | set(newcomers)
            order = dict.fromkeys(chain(*(report.order for report in reports), self._homes, newcomers))
            self._plan([index for index in order if index in used])
        elif newcomers:
            self._plan([*self._homes, *reversed(newcomers)])

    def _plan(self, order: Sequence[int]) -> None:
        tensors = [self.parameters[index] for index in order]
        kinds = [id(tensor) if travels_alone(tensor) else (tensor.dtype, tensor.device) for tensor in tensors]
        groups = plan_buckets([tensor.nbytes for tensor in tensors], kinds, self._capacity)
        old = {frozenset(bucket.indices): bucket for bucket in self.buckets}
        members = [[order[position] for position in group] for group in groups]
        kept = [old.get(frozenset(indices)) for indices in members]
        self.buckets, old = [], {}  # old memory goes as the gradients move out of it
        for indices, bucket in zip(members, kept, strict=True):
            if bucket is None:
                parameters = [self.parameters[index] for index in indices]
                kind = LoneBucket if travels_alone(parameters[0]) else Bucket
                bucket = kind(indices, parameters, self.team.transport(parameters[0].device))
                if self._fitted and kind is Bucket:
                    bucket.pack()
            self.buckets.append(bucket)
        self._homes = {index: position for position, bucket in enumerate(self.buckets) for index in bucket.indices}
        self._large = {
            index: (position, slot)
            for position, bucket in enumerate(self.buckets)
            for slot, index in enumerate(bucket.indices)
            if self.parameters[index].numel() >= _ADOPT_NUMEL and type(bucket) is Bucket
        }
