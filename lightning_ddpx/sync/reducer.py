"""The state of one gradient sync: which gradients have arrived, which buckets have left, and what remains."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, is_

import torch
from torch import Tensor

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.graph import keep_backward_on_one_thread
from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transports.base import FlatBuffer, Wait
from lightning_ddpx.sync.bucket import Bucket, travels_alone
from lightning_ddpx.sync.comm_hook import CommHook
from lightning_ddpx.sync.heap import keep_freed_memory
from lightning_ddpx.sync.hooks import BackwardHooks
from lightning_ddpx.sync.layout import Fitted, Layout
from lightning_ddpx.sync.leftovers import average_leftover
from lightning_ddpx.sync.overlap import OverlapVote
from lightning_ddpx.sync.plan import latency_bytes
from lightning_ddpx.sync.report import Report, Verdict
from lightning_ddpx.sync.rows import RowSync

# A filler's gradients are dropped as they arrive, so what it holds here is from its earlier batches.
_SYNC = Call("the gradient sync", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=Report)
_GRAD, _IS_SPARSE = attrgetter("grad"), attrgetter("is_sparse")
Routes = tuple[Fitted, dict[int, int]]  # the buckets, and for how many syncs each table has gone whole


class Reducer:
    """Buckets leave in one fixed order, and what does not fit the plan is settled at the end, by agreement.

    So the plan affects only speed: no graph, however it differs between ranks or steps, loses a gradient. All ranks
    build it together, on parameters that they have compared.

    Args:
        capacity: The most bytes of a bucket.
        sparse: The ids of the parameters whose gradient is expected to be sparse.
        tables: The ids of those whose dense gradient is expected to be zero in most rows.
    """

    def __init__(
        self,
        team: Team,
        parameters: list[Tensor],
        capacity: int,
        overlapped: bool,
        backend: str = "auto",
        sparse: Collection[int] = (),
        tables: Collection[int] = (),
    ) -> None:
        self.team, self.parameters = team, parameters
        self.buckets_sent = 0
        self.never_used = set(range(len(parameters)))
        self._name = f"set up in call {team.control.rounds}"
        self._overlapped = overlapped
        # Asked for each time, since the team connects afresh after a fault in a nested run.
        self._transport = partial(team.transport, backend=backend)
        self._hooks: BackwardHooks | None = None
        self._comm_hook: CommHook | None = None
        self._vote: OverlapVote | None = None  # only where it takes one to send a bucket early
        self._owners: Mapping[int, int] | None = None
        self._fresh = {index for index, parameter in enumerate(parameters) if parameter.grad is not None}
        self._arrived: dict[int, None] = {}  # in order
        self._counted: set[int] = set()  # those that their bucket no longer waits for
        self._waits: list[Wait] = []
        self._is_paused = False
        self._lock = threading.RLock()  # autograd runs a thread for each device

        devices = {parameter.device for parameter in parameters}
        self._shares_queue = any(self._transport(device).shares_queue for device in devices)
        self._gpu = next((device for device in devices if device.type == "cuda"), None)
        if len(devices) > 1:
            keep_backward_on_one_thread()
        dense = [index for index, one in enumerate(parameters) if one.requires_grad and id(one) not in sparse]
        self._rows = RowSync(team, parameters, tables, self._transport)
        self.row_tables = {id(parameters[index]) for index in self._rows.limits}
        self.layout = Layout(parameters, self._transport, dense[::-1], capacity, self._latency(), self._rows.limits)
        # Twice the gradients, since the heap has holes. It ends with the reducer, should that never be closed.
        lone_bytes = sum(parameter.nbytes for parameter in parameters if travels_alone(parameter))
        self._free_heap = weakref.finalize(self, keep_freed_memory(2 * lone_bytes))
        team.add_reducer(self)

    @property
    def buckets(self) -> list[Bucket]:
        return self.layout.buckets

    # Setting up

    def hook_into_backward(
        self, on_start: Callable[[], None], on_gradient: Callable[[int], None], on_end: Callable[[], None]
    ) -> None:
        """From now on it sees every gradient, and weighs it as the step says. Until then, any gradient may be new."""
        self._hooks = BackwardHooks(self.team, self.parameters, on_start, on_gradient, on_end)
        self._prepare_vote()
        self.follow_step()

    def follow_step(self) -> None:
        if self._hooks is not None:
            self._hooks.weigh(1 if self._is_paused else self.team.step.weight_of(self.team.rank))

    def pause(self, is_paused: bool) -> None:
        """While paused, the team's steps are not its own, so it leaves gradients as they are."""
        self._is_paused = is_paused
        self.follow_step()

    def use_comm_hook(self, hook: CommHook) -> None:
        """A hook calls torch.distributed, and expects every gradient in a bucket."""
        self._comm_hook, self._shares_queue = hook, True
        self._rows, self.row_tables = RowSync(self.team, self.parameters, (), self._transport), set()
        self.layout.suit_comm_hook()
        self._prepare_vote()

    def address_to(self, owners: Mapping[int, int] | None) -> None:
        """With `owners`, by the id of the parameter, only its owner is left with a parameter's mean gradient."""
        self._owners = owners

    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters]

    def routes(self) -> Routes | None:
        """What the syncs have settled. With three ranks, a sum's last bits depend on how its terms travel."""
        return self.layout.fitted and (self.layout.fitted, dict(self._rows.times_whole))

    def go_back_to(self, routes: Routes) -> None:
        fitted, times_whole = routes
        self._rows.times_whole = Counter(times_whole)
        self.layout.take_in(self._rows.give_up())
        self.layout.go_back_to(fitted)

    def close(self) -> None:
        """Involves no other rank, since it also runs after one has failed."""
        if self._hooks is not None:
            self._hooks.remove()
        self.layout.release()
        self.buckets_sent, self._waits, self._hooks, self._vote = 0, [], None, None
        self._free_heap()
        self.team.remove_reducer(self)

    def _latency(self) -> int | None:
        """Of the link that buckets are fitted to. Small ones are of use only where they travel beside backward."""
        transport = self._transport(self._gpu or torch.device("cpu"))
        if not self._overlapped or transport.shares_memory:
            return None
        return latency_bytes(transport.name, self.team.size)

    def _prepare_vote(self) -> None:
        if self._overlapped and self._shares_queue and self._hooks is not None:
            self._vote = OverlapVote(self.team, self._hooks.nodes, self._count_hidden)

    # During backward

    def expect_backward(self) -> None:
        """Before a forward."""
        if self.buckets_sent:
            raise RuntimeError(
                f"Rank {self.team.rank}: the last backward failed after some gradients had been sent, so training "
                "cannot go on. grad_sync='synchronous' lets a failed backward be tried again."
            )
        if self._hooks is not None:
            self._hooks.forget_failed_passes()

    def note_forward(self, outputs: Sequence[Tensor]) -> None:
        """Of which the next sync's backward will start."""
        if self._vote is not None and self.team.overlapping is self:
            self._vote.note_forward(outputs)
        self._rows.note_forward(outputs)

    def start_backward(self) -> None:
        """One that will end in `finish`."""
        if self._vote is not None and self.team.overlapping is self:
            self._vote.start()

    def join_backward(self) -> None:
        """Called from inside a backward pass, which then ends in a sync even if it reaches no parameter."""
        if self._hooks is not None:
            self._hooks.started()

    def accumulate(self, index: int) -> None:
        """A gradient has grown, and will be averaged in some later sync."""
        self._fresh.add(index)
        if index in self.layout.large:
            position, slot = self.layout.large[index]
            if position >= self.buckets_sent:
                with self.team.meter.syncing(f"pack bucket {position}", blocks=False):
                    self.buckets[position].adopt(slot)

    def arrive(self, index: int) -> None:
        """A gradient has grown, probably for the last time before `finish`."""
        if not self._overlapped:
            self.accumulate(index)
            return
        with self._lock:
            self.accumulate(index)
            self._arrived[index] = None
            if self._vote is None or self._hooks is None or not self._hooks.is_in_inner_pass():
                self._count(index)

    def send_buckets_up_to(self, count: int) -> None:
        with self._lock:
            self.team.settle()  # which may change the gradients' weight
            for position in range(self.buckets_sent, count):
                bucket = self._packed(position)
                bucket.take_gradients()
                self.buckets_sent += 1
                if self._comm_hook is None:
                    wait = self._transport(bucket.buffer.device).start_average([bucket.buffer], background=True)
                else:
                    wait = self._comm_hook.start(bucket, position, is_last=self.buckets_sent == len(self.buckets))
                self._waits.append(wait)

    def _count(self, index: int) -> None:
        """Send the buckets that were waiting only for this gradient."""
        if index in self._counted or index not in self.layout.homes or self.team.overlapping is not self:
            return
        buckets = self.layout.buckets  # not the property, since this runs for every gradient
        if not self._counted:
            if self._must_fit_first():
                return
            for bucket in buckets:
                bucket.start_counting()
        self._counted.add(index)
        buckets[self.layout.homes[index]].awaited -= 1
        while self.buckets_sent < len(buckets) and buckets[self.buckets_sent].awaited == 0:
            if self._vote is not None and not self._vote.allows_overlap():
                return
            self.send_buckets_up_to(self.buckets_sent + 1)

    def _must_fit_first(self) -> bool:
        """With three ranks a sum's last bits depend on the buckets, and a resumed run starts with the first ones.

        So where the link has given a model its several buckets, the first sync already uses the fitted ones.
        """
        return not self.layout.is_fitted and self.layout.is_cut_for_link and self.team.size > 2

    def _count_hidden(self) -> None:
        """The vote could not see inside a reentrant checkpoint, so the ranks compare what has arrived there."""
        if self._vote is not None and self._vote.allows_overlap():
            with self._lock:
                for index in self._vote.share_hidden(self._arrived.keys() - self._counted):
                    self._count(index)

    # After backward

    def finish(self) -> None:
        """Replace every gradient by its mean over the ranks."""
        if self._overlapped and self._shares_queue and self._hooks is None and self.team.overlapping is self:
            self.send_buckets_up_to(len(self.buckets))  # by hand there is no vote, and another rank may have sent any
        if self._vote is not None:
            self._vote.end_backward(self.buckets_sent)
        report = self._report()
        verdict = Verdict.of(self.team.exchange(_SYNC, report, self._name))
        leftovers = {index: self.parameters[index].grad for index in report.leftovers}  # before buckets replace them
        if self._must_fit_first() and not self.buckets_sent:
            self.layout.refit(replace(verdict, leftovers={}))
        packed = self._start_remaining_buckets(verdict)
        tables = self._rows.average(verdict)  # while the buckets are on their way
        self._finish_buckets(verdict, packed)
        self._average_leftovers(verdict, leftovers, except_for=tables)
        if self.never_used:
            self.never_used -= verdict.leftovers.keys() | (self.layout.homes.keys() - verdict.stale)
        self.layout.refit(verdict)
        if given_up := self._rows.give_up():
            self.layout.take_in(given_up)
        if self._gpu is not None:
            self.team.note_average(self._gpu)

    def abandon(self) -> None:
        """Each gradient keeps its value, or its mean if its bucket had already left."""
        self._wait()
        for bucket in self.buckets[: self.buckets_sent]:
            late = [parameter.grad for parameter in bucket.parameters]
            bucket.give_gradients(except_for=bucket.absent)
            for parameter, gradient in zip(bucket.parameters, late, strict=True):
                if gradient is not None and parameter.grad is not gradient:
                    parameter.grad.add_(gradient)  # type: ignore[union-attr]
        self._reset()

    def _report(self) -> Report:
        report = Report(set(), set(), {}, [] if self.layout.is_fitted else list(self._arrived), {})
        for bucket in self.buckets[: self.buckets_sent]:
            report.absent.update(bucket.absent)
        gradients = list(map(_GRAD, self.parameters))
        if not report.absent and self._is_as_planned(gradients):
            return report

        for index, gradient in enumerate(gradients):
            is_planned = index in self.layout.homes
            has_bucket_ahead = is_planned and self.layout.homes[index] >= self.buckets_sent
            is_new = index in self._fresh or self._hooks is None
            if gradient is not None and (gradient.is_sparse or not has_bucket_ahead):
                sparse_dims = gradient.sparse_dim() if gradient.is_sparse else 0
                report.leftovers[index] = sparse_dims, is_new or is_planned
            if has_bucket_ahead and (gradient is None or gradient.is_sparse):
                report.absent.add(index)
            if is_planned and not is_new:
                report.stale.add(index)
        report.stale.update(report.absent)
        report.rows.update(self._rows.count_rows())
        return report

    def _is_as_planned(self, gradients: list[Tensor | None]) -> bool:
        """The usual case, found without a loop in Python."""
        if not len(self._fresh) == len(self.layout.homes) == len(gradients):
            return False
        if self.buckets_sent:  # a gradient that is here after its bucket has left came late
            return self.buckets_sent == len(self.buckets) and all(map(is_, gradients, repeat(None)))
        return not any(map(is_, gradients, repeat(None))) and not any(map(_IS_SPARSE, gradients))

    def _start_remaining_buckets(self, verdict: Verdict) -> list[Bucket]:
        if self._comm_hook is not None and self.layout.has_news(verdict):  # a hook counts on seeing every bucket
            self.send_buckets_up_to(len(self.buckets))
        rest = [
            self._packed(position)
            for position in range(self.buckets_sent, len(self.buckets))
            if not verdict.stale.issuperset(self.buckets[position].indices)
        ]
        by_device: dict[torch.device, list[FlatBuffer]] = {}
        for bucket in rest:
            by_device.setdefault(bucket.buffer.device, []).append(bucket.buffer)
        for device, buffers in by_device.items():
            self._waits.append(self._transport(device).start_average(buffers, background=False))
        return rest

    def _finish_buckets(self, verdict: Verdict, rest: list[Bucket]) -> None:
        self._wait()
        for bucket in chain(self.buckets[: self.buckets_sent], rest):
            bucket.give_gradients(except_for=verdict.absent)
        self._reset()

    def _average_leftovers(self, verdict: Verdict, mine: dict[int, Tensor | None], except_for: list[int]) -> None:
        for index, sparse_dims in verdict.leftovers.items():
            if index in except_for:
                continue
            parameter = self.parameters[index]
            mean = average_leftover(self.team, parameter, mine.pop(index, None), sparse_dims)
            if index in self.layout.homes and index not in verdict.absent:
                parameter.grad.add_(mean)  # type: ignore[union-attr]
            else:
                parameter.grad = mean

    def _packed(self, position: int) -> Bucket:
        bucket = self.buckets[position]
        with self.team.meter.syncing(f"pack bucket {position}", blocks=False):
            bucket.pack()
        bucket.address_to(self._owners)
        return bucket

    def _wait(self) -> None:
        while self._waits:
            self._waits.pop(0)()

    def _reset(self) -> None:
        self.buckets_sent = 0
        self._fresh.clear()
        self._arrived.clear()
        self._counted.clear()
        if self._vote is not None:
            self._vote.reset()
