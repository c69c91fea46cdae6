"""The vote before each step of evaluation or prediction."""

from collections import Counter, deque
from typing import NamedTuple

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.team import Team
from lightning_ddpx.data.dealing import Hand, Piece, split_evenly, whole_in_turn
from lightning_ddpx.data.rows import leading_size
from lightning_ddpx.run.evenness import PREDICTION, TRAINING, Evenness, Need, Shape
from lightning_ddpx.run.feeds.turns import NO_BATCH, Item, Source, Turn, check_orders, digest_of
from lightning_ddpx.run.signals import Signals

_FILLING = (
    "The evaluation step calls torch.distributed, so an uneven batch is taken in even pieces, with repeated samples. "
    "Logs and torchmetrics leave those out, but what your own code gathers or collects holds them, and a value that "
    'depends on the whole batch can change. DDPXStrategy(uneven="pad") gives what ddp does.'
)


class _EvaluationVote(NamedTuple):
    wish: int
    position: tuple[int, int] | None  # of the rank's next batch: its loader's index, and its own
    rows: int
    is_last: bool
    need: int
    need_in_training: int  # if that calls torch.distributed too, the loss is probably over the whole batch
    order: int


_EVALUATION = Call("fetching an evaluation batch", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_EvaluationVote)
_PIECE: Call[None] = Call("the next piece of a batch", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class EvaluationFeed:
    """For one pass. A rank without a batch gets `NO_BATCH`, and runs no user code, so nothing counts twice.

    If the step calls torch.distributed, an uneven one is taken in pieces. Padding would put real and repeated rows in
    one batch, where no log or metric could tell them apart.
    """

    def __init__(self, team: Team, signals: Signals, evenness: Evenness, source: Source, stage: str) -> None:
        self._team, self._signals, self._evenness, self._source, self._stage = team, signals, evenness, source, stage
        self._held: tuple[Item | None, bool] | None = None  # fetched, while other ranks finish an earlier loader
        self._pieces: deque[Turn] = deque()
        self._added_steps: Counter[int] = Counter()  # for each loader

    def __next__(self) -> Turn:
        if self._pieces:
            self._team.exchange(_PIECE)
        else:
            self._pieces.extend(self._next_step())
        return self._pieces.popleft()

    def _next_step(self) -> list[Turn]:
        if self._held is None:
            self._held = self._fetch()
        item, is_last = self._held
        votes = self._vote(item, is_last)
        waiting = {rank: vote for rank, vote in votes.items() if vote.position is not None}
        if not waiting:
            raise StopIteration

        position = min(vote.position for vote in waiting.values() if vote.position is not None)
        active = {rank: vote for rank, vote in waiting.items() if vote.position == position}
        check_orders(active)
        batch = NO_BATCH
        if item is not None and self._team.rank in active:
            batch, self._held = item[0], None
        is_last = len(active) == len(waiting) and all(vote.is_last for vote in active.values())

        loader, index = position
        hands, need = self._hands(loader, index), Need(max(vote.need for vote in votes.values()))
        can_pad = self._stage != PREDICTION and any(hand.padded is not None for hand in hands.values())  # as in ddp
        index += self._added_steps[loader]
        if can_pad and need is Need.EVERY_RANK and (self._source.is_sequential or len(self._source.shares) == 1):
            is_contrasted = any(vote.need_in_training == Need.EVERY_RANK for vote in votes.values())
            return self._in_pieces((batch, index, loader), hands[loader], is_contrasted, is_last)
        idle = tuple(rank for rank in votes if rank not in active)
        is_uneven = can_pad or bool(idle) or len({vote.rows for vote in active.values()}) > 1
        shape = Shape(self._stage, is_uneven, can_pad, is_uneven and self._source.shares.are_strided)
        return [Turn((batch, index, loader), is_last, shape, idle=idle)]

    def _fetch(self) -> tuple[Item | None, bool]:
        item, is_last = self._source.fetch()
        if item is not None and self._source.shares.has_run_out(self._hands(item[2], item[1])):
            return None, True
        return item, is_last

    def _hands(self, loader: int, index: int) -> dict[int, Hand]:
        return self._source.shares.hands(index, loader if self._source.is_sequential else None)

    def _vote(self, item: Item | None, is_last: bool) -> dict[int, _EvaluationVote]:
        position, rows, order = None, 0, 0
        if item is not None:
            batch, index, loader = item
            position, rows, order = (loader, index), leading_size(batch), digest_of(self._hands(loader, index))
        needs = int(self._evenness.need(self._stage)), int(self._evenness.need(TRAINING))
        mine = _EvaluationVote(self._signals.vote(), position, rows, is_last, needs[0], needs[1], order)
        votes = self._team.exchange(_EVALUATION, mine).facts
        self._signals.act(vote.wish for vote in votes.values())
        return votes

    def _in_pieces(self, item: Item, hand: Hand, is_contrasted: bool, is_last: bool) -> list[Turn]:
        batch, index, loader = item
        assert hand.sizes is not None
        if not hand.pads_to_one_size:
            pieces = [Piece(slice(None), tuple(rank for rank, size in enumerate(hand.sizes) if not size))]
        else:
            pieces = whole_in_turn(hand.sizes) if is_contrasted else split_evenly(hand.sizes)
        self._added_steps[loader] += len(pieces) - 1
        self._evenness.say_once(_FILLING)

        turns = []
        for number, piece in enumerate(pieces):
            part = batch
            if len(pieces) > 1 or self._team.rank in piece.padding_on:
                part = self._source.combine(None, {loader: self._source.shares.load(loader, hand.padded[piece.rows])})
            shape = Shape(self._stage, is_padded=True)
            turns.append(Turn((part, index + number, loader), is_last and piece is pieces[-1], shape, piece.padding_on))
        return turns
