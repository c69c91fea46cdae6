"""One pass of the user's `for batch in loader`. What its regular steps do decides what becomes of the uneven ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import torch

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.reports import RankError, name_ranks
from lightning_ddpx.data.dealing import Hand
from lightning_ddpx.data.rows import leading_size
from lightning_ddpx.fabric.run import Run
from lightning_ddpx.fabric.steps import Counts, Habit, Step
from lightning_ddpx.run.evenness import EVALUATION, TRAINING, Need, Shape
from lightning_ddpx.run.feeds.lending import Lending
from lightning_ddpx.sync.batchnorm import trains_local_batch_norm

_NO_BATCH = object()
_RUNS_AHEAD = "the loop has fetched batches without a backward between them"
_PADDING = (
    "The ranks' batches differ in some steps, and {reason}. Those steps are padded with repeated samples, as under "
    "ddp. fabric.strategy.own_rows leaves them out."
)


class _Vote(NamedTuple):
    rows: int | None  # None without a batch
    habit: int
    need: int


_FETCH = Call("fetching a batch from a Fabric loader", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_Vote)


@dataclass
class History:
    """What a loader's passes have shown."""

    name: str
    most_optimizer_steps: int = 0
    runs_ahead: bool = False  # as a prefetcher does. The step that is running is then not the one that was fetched


class Plan(NamedTuple):
    """What is known of a pass without asking the other ranks."""

    hand: Callable[[int], Hand | None] | None  # if every step is known
    is_even: bool = False  # otherwise, whether all ranks have equally many batches
    is_strided: bool = False


class Feed:
    """The ranks vote only on steps that may be uneven.

    Args:
        plan: Called once the sampler has been read.
        load: Makes the batch of some indices.
    """

    def __init__(self, run: Run, history: History, plan: Callable[[], Plan], load: Callable[[Any], Any]) -> None:
        self._run, self._team, self._steps = run, run.team, run.steps
        self._history, self._plan, self._load = history, plan, load
        self._lending = Lending(run.team)
        self._habit = Habit.UNKNOWN
        self._gone: tuple[int, ...] = ()  # the ranks that have left the loop
        may_train = torch.is_grad_enabled() and any(replica.module.training for replica in run.steps.replicas)
        self._first_guess = Habit.TRAINS if may_train else Habit.QUIET
        self._stage = f"{history.name}, {self._first_guess.name}"  # under which its needs are noted

    def batches(self, own: Iterator[Any]) -> Iterator[Any]:
        plan = None
        for number in count():
            batch = next(own, _NO_BATCH)
            plan = plan or self._plan()
            hand = None if plan.hand is None else plan.hand(number)
            is_known = plan.is_even if plan.hand is None else hand is None or hand.sizes is None
            step = Step(Shape(self._stage), gone=self._gone)
            if not (is_known or self._gone):
                with self._steps.own_calls():
                    batch, step = self._vote(batch, hand, plan.is_strided)
            if batch is _NO_BATCH:
                if self._team.rank in step.gone:  # it must know as well as the others that this step was uneven
                    self._steps.begin(step)
                    self._steps.end(step)
                return
            if step.own_rows.stop != 0:
                self._lending.last_batch = batch
            step.most_optimizer_steps = self._history.most_optimizer_steps
            self._steps.begin(step)
            before = self._steps.counts
            try:
                yield batch
            finally:
                self._steps.end(step)
            self._learn(before, self._steps.counts)

    def _learn(self, before: Counts, after: Counts) -> None:
        if self._gone and after.calls != before.calls:
            self._team.fail(
                f"rank {self._team.rank} has made a collective in a step for which {name_ranks(self._gone)} had no "
                'batch, and had left the loop, since no earlier step had made one. Set DDPXStrategy(uneven="pad").'
            )
        self._habit |= after.habit_since(before)
        history = self._history
        history.runs_ahead |= Habit.TRAINS in self._habit and self._habit != Habit.TRAINS
        history.most_optimizer_steps = max(history.most_optimizer_steps, after.optimizer_steps - before.optimizer_steps)

    def _vote(self, batch: Any, hand: Hand | None, is_strided: bool) -> tuple[Any, Step]:
        evenness = self._run.evenness
        habit = self._habit or self._first_guess
        if Habit.TRAINS in habit and self._history.runs_ahead:
            habit |= Habit.QUIET
        mine = _Vote(None if batch is _NO_BATCH else leading_size(batch), habit.value, evenness.need(self._stage))
        votes = self._team.exchange(_FETCH, mine).facts
        absent = tuple(rank for rank, vote in votes.items() if vote.rows is None)
        is_ragged = len({vote.rows for vote in votes.values()}) > 1
        if len(absent) == self._team.size or not (is_ragged or hand):
            return batch, Step(Shape(self._stage))

        for vote in votes.values():
            habit |= Habit(vote.habit)
        can_pad = hand is not None or bool(absent)
        need = Need(max(vote.need for vote in votes.values()))
        reason = self._reason_to_pad(habit, need, hand, absent) if can_pad else None
        if reason is not None:
            evenness.say_once(_PADDING.format(reason=reason))
        if can_pad and (reason is not None or evenness.mode == "pad"):
            return self._padded(batch, hand, absent)

        shape = Shape(TRAINING if Habit.TRAINS in habit else EVALUATION, True, can_pad, is_strided)
        if habit == Habit.QUIET:
            self._gone = absent
            if absent and not self._habit:
                self._steps.share_buffers()
            return batch, Step(shape, gone=absent)
        step = Step(shape, fillers=absent)
        return self._borrowed(batch, absent, step), step

    def _reason_to_pad(self, habit: Habit, need: Need, hand: Hand | None, absent: tuple[int, ...]) -> str | None:
        mode = self._run.evenness.mode
        if need is Need.EVERY_RANK:
            return "the step calls torch.distributed"
        if Habit.TRAINS not in habit or mode == "pad":
            return None
        if absent and habit != Habit.TRAINS:
            if mode == "exact":
                raise RankError(
                    f"There is no batch for {name_ranks(absent)}, and {_RUNS_AHEAD}, so it is not known which backward "
                    'to leave out. Set DDPXStrategy(uneven="pad"), or drop_last=True.'
                )
            return _RUNS_AHEAD
        if need is Need.EQUAL_ROWS:
            return "the step calls fabric.all_gather or fabric.all_reduce before its backward"
        has_lone_row = hand is not None and hand.sizes is not None and 1 in hand.sizes and max(hand.sizes) > 1
        if has_lone_row and mode == "auto" and any(trains_local_batch_norm(one.module) for one in self._steps.replicas):
            return "batch norm would be left with one row"
        return None

    def _padded(self, batch: Any, hand: Hand | None, absent: tuple[int, ...]) -> tuple[Any, Step]:
        step = Step(Shape(self._stage, is_padded=True))
        if hand is None:  # a whole batch is repeated, which need not have the size of the others
            step.shape = replace(step.shape, is_uneven=True)
            return self._borrowed(batch, absent, step), step
        if hand.padded is hand.batch:
            return batch, step
        step.own_rows = slice(0, len(hand.batch or ()))
        return self._load(hand.padded), step

    def _borrowed(self, batch: Any, absent: tuple[int, ...], step: Step) -> Any:
        if absent:
            self._lending.lend(batch, lender=next(rank for rank in range(self._team.size) if rank not in absent))
        if batch is not _NO_BATCH:
            return batch
        step.own_rows = slice(0, 0)
        return self._lending.borrow()
