"""The vote before each training step, and the padding or lending that follows from it.

A rank does not wait for it if all have promised another batch and it has its own. Should another then have none after
all, that one waits until they settle the vote, and borrows a batch then.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lightning_ddpx.comm.calls import Answers, Call, Filler, Idle
from lightning_ddpx.comm.team import Team
from lightning_ddpx.data.dealing import Hand
from lightning_ddpx.data.rows import leading_size
from lightning_ddpx.data.snapshots import Snapshot
from lightning_ddpx.run.evenness import TRAINING, Evenness, Need, Shape
from lightning_ddpx.run.feeds.lending import Lending
from lightning_ddpx.run.feeds.turns import Item, Source, Turn, check_orders, digest_of
from lightning_ddpx.run.signals import Signals, Wish

_PADDING = (
    "The ranks' batches differ in some steps, and {reason}. Those steps are padded with repeated samples, as under "
    'ddp. DDPXStrategy(uneven="exact") never pads.'
)


class _TrainingVote(NamedTuple):
    wish: int
    has_item: bool
    rows: int | None  # None without a batch: a loader may yield None
    is_last: bool
    need: int
    order: int  # a digest
    goes_on: bool  # without waiting for the other votes


_TRAINING = Call("fetching a training batch", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_TrainingVote)
# Another name, since other calls are routine after it.
_ACCUMULATING = Call(f"{_TRAINING.name} to accumulate", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_TrainingVote)


class TrainingFeed:
    """For one epoch. A rank without a batch borrows one, so that its hooks, optimizers and counters keep pace.

    Args:
        step: The number, in the loaders' own count, of the first one.
        has_batch_norm: Whether the model is training a layer that takes its statistics from this rank's rows alone.
    """

    def __init__(
        self,
        team: Team,
        signals: Signals,
        evenness: Evenness,
        source: Source,
        step: int,
        has_batch_norm: Callable[[], bool],
    ) -> None:
        self._team, self._signals, self._evenness, self._source = team, signals, evenness, source
        self._step, self._has_batch_norm = step, has_batch_norm
        self._lending = Lending(team)
        self._expects_batches = False  # on every rank, in the next step
        self._has_had_fillers = False
        self._snapshot: Snapshot | None = None  # of the batch of the last step that waited for its vote
        self._steps_change_batches = False  # if so, one could not be lent in the middle of a step

    def next_turn(self, revise: Callable[[Turn], None] | None = None, accumulates: bool = False) -> Turn:
        """With `revise`, the turn may be only the expected one. It is then called with the true one, later in the step.

        Args:
            accumulates: Whether the step is expected to have no sync. The same on every rank.
        """
        step, call = self._step, _ACCUMULATING if accumulates else _TRAINING
        if self._snapshot is not None:  # before the fetch, since a loader may use its tensors again
            self._steps_change_batches |= self._snapshot.has_changed()
            self._snapshot = None
        item, is_last, hands = self._fetch()
        batch, has_item = None if item is None else item[0], item is not None
        mine = self._own_vote(batch, has_item, is_last, hands)
        if revise is not None and self._may_go_on(mine, hands):
            self._team.control.defer(
                call, mine._replace(goes_on=True), lambda votes: revise(self._turn(batch, step, self._heard(votes)))
            )
            return Turn((batch, step, 0), False, Shape(TRAINING))

        votes = self._heard(self._team.exchange(call, mine))
        if not any(vote.has_item for vote in votes.distinct.values()):
            raise StopIteration
        if any(vote.goes_on for vote in votes.distinct.values()):  # too late to pad
            return self._turn(batch, step, votes)

        can_pad = any(hand.padded is not None for hand in hands.values())
        need = Need(max(vote.need for vote in votes.distinct.values()))
        if can_pad and (reason := self._reason_to_pad(hands, need)):
            self._evenness.say_once(_PADDING.format(reason=reason))
            batch, can_pad = self._padded(batch, hands), False
            votes = self._heard(self._team.exchange(call, self._own_vote(batch, True, is_last, hands)))
        turn = self._turn(batch, step, votes, can_pad)
        if revise is not None and self._expects_batches and not self._steps_change_batches:
            self._snapshot = Snapshot(batch)
        return turn

    def fetch_again(self) -> Item:
        """For a step that takes several batches. Its rank's role is settled, so a missing one is always padding."""
        step = self._step
        item, _, hands = self._fetch()
        can_pad = any(hand.padded is not None for hand in hands.values())
        if can_pad and (item is None or self._evenness.need(TRAINING)):
            self._evenness.say_once(_PADDING.format(reason="training_step takes several batches"))
            return self._padded(None if item is None else item[0], hands), step, 0
        if item is None and self._team.step.is_filler and not self._source.shares.dealt:
            return self._lending.borrow(), step, 0
        if item is None:
            raise StopIteration
        return item

    def _fetch(self) -> tuple[Item | None, bool, dict[int, Hand]]:
        item, is_last = self._source.fetch()
        hands = self._source.shares.hands(self._step)
        self._step += 1
        if self._source.shares.has_run_out(hands):
            item = None
        return item, is_last or item is None, hands

    def _own_vote(self, batch: Any, has_item: bool, is_last: bool, hands: Mapping[int, Hand]) -> _TrainingVote:
        rows = None if batch is None else leading_size(batch)
        need = int(self._evenness.need(TRAINING))
        wish = self._signals.vote(between_batches=True)
        return _TrainingVote(wish, has_item, rows, is_last, need, digest_of(hands), False)

    def _may_go_on(self, mine: _TrainingVote, hands: Mapping[int, Hand]) -> bool:
        is_even = all(hand.sizes is None and hand.padded is None for hand in hands.values())
        is_usual = is_even and mine.rows is not None and not (mine.is_last or mine.wish or self._signals.is_pending)
        return is_usual and self._expects_batches and not self._steps_change_batches

    def _heard(self, votes: Answers[_TrainingVote]) -> Answers[_TrainingVote]:
        distinct = votes.distinct.values()
        if not any(vote.goes_on for vote in distinct):
            self._signals.act(vote.wish for vote in distinct)
        else:  # some have begun this step, so all act before the next
            for vote in distinct:
                self._signals.hear(Wish(vote.wish))
        check_orders(votes.distinct)
        return votes

    def _turn(self, batch: Any, step: int, votes: Answers[_TrainingVote], can_pad: bool = False) -> Turn:
        distinct, pads = votes.distinct.values(), self._evenness.mode == "pad"
        rows = {vote.rows for vote in distinct}
        if batch is not None:
            self._lending.last_batch = batch
        if None in rows and len(rows) > 1:
            self._lending.lend(
                batch, lender=next(rank for rank, vote in votes.distinct.items() if vote.rows is not None)
            )
            batch = self._lending.borrow() if batch is None else batch
        fillers: tuple[int, ...] = ()
        if None in rows and not (pads and len(rows) > 1):
            fillers = tuple(rank for rank, vote in votes.facts.items() if vote.rows is None)
        self._has_had_fillers |= None in rows
        self._expects_batches = not (self._has_had_fillers or any(vote.is_last for vote in distinct))

        is_uneven = can_pad or bool(fillers) or len(rows - {None}) > 1
        shape = Shape(TRAINING, is_uneven, can_pad, is_uneven and self._source.shares.are_strided)
        return Turn((batch, step, 0), all(vote.is_last for vote in distinct), shape, fillers)

    def _reason_to_pad(self, hands: Mapping[int, Hand], need: Need) -> str | None:
        if need is Need.EVERY_RANK:
            return "the step calls torch.distributed"
        if need is Need.EQUAL_ROWS:
            return "the step calls self.all_gather or strategy.reduce"
        has_lone_row = any(hand.sizes and 1 in hand.sizes and max(hand.sizes) > 1 for hand in hands.values())
        if has_lone_row and self._evenness.mode == "auto" and self._has_batch_norm():
            return "batch norm would be left with one row"
        return None

    def _padded(self, batch: Any, hands: Mapping[int, Hand]) -> Any:
        """Loaded here, since a loader's workers have made its last batches long before."""
        shares = self._source.shares
        if batch is None and len(shares.dealt) < len(shares):
            return None
        wanted = {number: hand.batch if hand.padded is None else hand.padded for number, hand in hands.items()}
        new = [number for number, hand in hands.items() if batch is None or wanted[number] is not hand.batch]
        return self._source.combine(batch, {number: shares.load(number, wanted[number]) for number in new})
