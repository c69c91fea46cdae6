"""What becomes of an uneven step. Where in doubt it is padded, as under ddp. No communication happens here."""

import enum
from typing import NamedTuple

from lightning_ddpx.run.evenness import Need


class Habit(enum.Flag):
    """What the steps of a loop have done."""

    UNKNOWN = 0
    TRAINS = enum.auto()
    CALLS = enum.auto()  # a collective, and no backward
    QUIET = enum.auto()


class Padding(enum.Enum):
    """Why a step is padded."""

    ASKED_FOR = 'uneven="pad" is set'
    FOREIGN_CALL = "the step calls torch.distributed"
    FABRICS_CALL = "the step calls fabric.all_gather or fabric.all_reduce before its backward"
    LONE_ROW = "batch norm would be left with one row"
    RUNS_AHEAD = "the loop has fetched batches without a backward between them"
    EVALUATION = "the loop has no backward to leave out"


class Situation(NamedTuple):
    """The same on every rank."""

    mode: str
    habit: Habit
    need: Need
    lacks_a_batch: bool  # on some rank
    has_lone_row: bool  # in batch norm


def why_to_pad(situation: Situation) -> Padding | None:
    """With None the batches stay as they are, and a rank that has none is a filler."""
    mode, habit, need, lacks_a_batch, has_lone_row = situation
    if mode == "pad":
        return Padding.ASKED_FOR
    if need is Need.EVERY_RANK:
        return Padding.FOREIGN_CALL
    if Habit.TRAINS not in habit:
        return Padding.EVALUATION if lacks_a_batch else None
    if lacks_a_batch and habit != Habit.TRAINS:  # the next backward may be that of an earlier batch
        return Padding.RUNS_AHEAD
    if need is Need.EQUAL_ROWS:
        return Padding.FABRICS_CALL
    return Padding.LONE_ROW if has_lone_row and mode == "auto" else None
