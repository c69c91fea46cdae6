"""One pass of the user's `for batch in loader`. What its regular steps do decides what becomes of the uneven ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.reports import RankError, name_ranks
from lightning_ddpx.data.dealing import Hand
from lightning_ddpx.data.rows import leading_size
from lightning_ddpx.fabric.decisions import Habit, Padding, Situation, why_to_pad
from lightning_ddpx.fabric.run import Run
from lightning_ddpx.fabric.steps import ALL_ROWS, Counts, Step
from lightning_ddpx.run.evenness import EVALUATION, TRAINING, Need, Shape
from lightning_ddpx.run.feeds.lending import Lending
from lightning_ddpx.sync.batchnorm import trains_local_batch_norm
from lightning_ddpx.sync.comparing import check_same_settings

_NO_BATCH = object()
_PADDING = (
    "The ranks' batches differ in some steps, and {reason}. Those steps are padded with repeated samples, as under "
    "ddp. Index with fabric.strategy.own_rows to leave them out of a score."
)
_READ_ALONE = (
    "Fabric begins a new epoch whenever a loader is iterated, and some ranks have done so more often, so their shares "
    "overlap. To look at a batch on one rank, use the loader that was passed to setup_dataloaders."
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
    habit: Habit = Habit.UNKNOWN  # of the latest
    most_optimizer_steps: int = 0
    runs_ahead: bool = False  # as a prefetcher does


class Plan(NamedTuple):
    """What is known of a pass without asking the other ranks."""

    hand: Callable[[int], Hand | None] | None = None  # if we have dealt it
    is_strided: bool = False
    shuffled_as: int | None = None  # the epoch, if the ranks have not compared their orders
    is_even: bool = False  # otherwise: whether all ranks have equally many batches
    own_rows: Callable[[int], slice] = lambda _: ALL_ROWS  # of each step, if Fabric has padded it


class Feed:
    """The ranks vote only on steps that may be uneven.

    Args:
        plan: Called once the sampler has been read.
        load: Makes the batch of some indices.
    """

    def __init__(self, run: Run, history: History, plan: Callable[[], Plan], load: Callable[[Any], Any]) -> None:
        self._team, self._steps, self._evenness = run.team, run.steps, run.evenness
        self._history, self._plan, self._load = history, plan, load
        self._lending = Lending(run.team)
        self._seen = Habit.UNKNOWN
        may_train = torch.is_grad_enabled() and any(replica.module.training for replica in run.steps.replicas)
        self._first_guess = Habit.TRAINS if may_train else Habit.QUIET
        self._stage = f"{history.name}, {self._first_guess.name}"  # under which its needs are noted

    def batches(self, own: Iterator[Any]) -> Iterator[Any]:
        plan = None
        for number in count():
            batch = next(own, _NO_BATCH)
            plan = plan or self._plan()
            hand = None if plan.hand is None else plan.hand(number)
            step = Step(Shape(self._stage), self._history.most_optimizer_steps, not self._seen, plan.own_rows(number))
            if self._needs_vote(plan, hand):
                with self._steps.own_calls():
                    batch = self._even_out(batch, step, hand, plan.is_strided)
            if batch is _NO_BATCH:
                return
            with self._steps.taking(step):
                yield batch
            self._learn(step.at_start, self._steps.counts)
            if number == 0 and self._seen == Habit.TRAINS and plan.shuffled_as is not None:  # so all ranks are here
                check_same_settings(self._team, {"the epoch": plan.shuffled_as}, "shuffled loaders", _READ_ALONE)

    @property
    def _habit(self) -> Habit:
        habit = self._seen or self._first_guess
        return habit | Habit.QUIET if Habit.TRAINS in habit and self._history.runs_ahead else habit

    def _needs_vote(self, plan: Plan, hand: Hand | None) -> bool:
        if plan.hand is not None:
            return hand is not None and hand.sizes is not None
        # In a loop that needs no other rank, each may end when its own data does.
        is_alone = self._habit == Habit.QUIET and not self._evenness.need(self._stage)
        return not (plan.is_even or is_alone)

    def _learn(self, before: Counts, after: Counts) -> None:
        if after.backwards != before.backwards:
            self._seen |= Habit.TRAINS
        else:
            self._seen |= Habit.QUIET if after.calls == before.calls else Habit.CALLS
        history = self._history
        history.habit = self._seen
        history.runs_ahead |= Habit.TRAINS in self._seen and self._seen != Habit.TRAINS
        history.most_optimizer_steps = max(history.most_optimizer_steps, after.optimizer_steps - before.optimizer_steps)

    def _even_out(self, batch: Any, step: Step, hand: Hand | None, is_strided: bool) -> Any:
        """The batch to yield. It also completes `step`."""
        rows = None if batch is _NO_BATCH else leading_size(batch)
        mine = _Vote(rows, self._habit.value, self._evenness.need(self._stage))
        votes = self._team.exchange(_FETCH, mine).facts
        if batch is not _NO_BATCH:
            self._lending.last_batch = batch
        if hand is None and len({vote.rows for vote in votes.values()}) == 1:
            return batch

        absent = tuple(rank for rank, vote in votes.items() if vote.rows is None)
        situation = self._situation(list(votes.values()), hand, bool(absent))
        can_pad = hand is not None or bool(absent)
        if can_pad and (padding := why_to_pad(situation)):
            self._announce(padding, absent)
            step.shape = Shape(self._stage, is_uneven=hand is None, is_padded=True)  # a lent batch may be of any size
            return self._filled_up(batch, step, hand, absent)
        step.shape = Shape(TRAINING if Habit.TRAINS in situation.habit else EVALUATION, True, can_pad, is_strided)
        step.fillers = absent
        if hand is not None and batch is not _NO_BATCH:
            return batch
        return self._filled_up(batch, step, hand, absent)

    def _situation(self, votes: list[_Vote], hand: Hand | None, lacks_a_batch: bool) -> Situation:
        habit = Habit.UNKNOWN
        for vote in votes:
            habit |= Habit(vote.habit)
        sizes = () if hand is None else hand.sizes or ()
        has_batch_norm = any(trains_local_batch_norm(replica.module) for replica in self._steps.replicas)
        has_lone_row = has_batch_norm and 1 in sizes and max(sizes) > 1
        need = Need(max(vote.need for vote in votes))
        return Situation(self._evenness.mode, habit, need, lacks_a_batch, has_lone_row)

    def _announce(self, padding: Padding, absent: tuple[int, ...]) -> None:
        if padding is Padding.RUNS_AHEAD and self._evenness.mode == "exact":
            raise RankError(
                f"There is no batch for {name_ranks(absent)}, and {padding.value}, so it is not known which backward "
                'to leave out. Set DDPXStrategy(uneven="pad"), or drop_last=True.'
            )
        is_known = padding is Padding.ASKED_FOR or (Habit.TRAINS not in self._habit and self._steps.reads_own_rows)
        if not is_known:
            self._evenness.say_once(_PADDING.format(reason=padding.value))

    def _filled_up(self, batch: Any, step: Step, hand: Hand | None, absent: tuple[int, ...]) -> Any:
        """As ddp would pad it, or else a copy of another rank's. All ranks call it together if there is no `hand`."""
        if hand is not None and hand.padded is not hand.batch:
            step.own_rows = slice(0, len(hand.batch or ()))
            return self._load(hand.padded)
        if hand is None and absent:
            self._lending.lend(batch, lender=next(rank for rank in range(self._team.size) if rank not in absent))
        if batch is not _NO_BATCH:
            return batch
        step.own_rows = slice(0, 0)
        return self._lending.borrow()
