from itertools import product

from lightning_ddpx.fabric.decisions import Habit, Situation, why_to_pad
from lightning_ddpx.run.evenness import Need

HABITS = [Habit(value) for value in range(1, 8)]
ALL = [Situation(*one) for one in product(["auto", "exact", "pad"], HABITS, Need, [False, True], [False, True])]


def test_a_gradient_is_dropped_only_if_every_step_had_its_own_backward_and_no_collective_of_others():
    with_filler = [one for one in ALL if one.lacks_a_batch and why_to_pad(one) is None]
    assert {(one.habit, one.need) for one in with_filler} == {(Habit.TRAINS, Need.NOTHING)}
    assert {one.mode for one in with_filler} == {"auto", "exact"}


def test_nothing_is_padded_for_a_step_that_needs_nothing():
    plain = [one for one in ALL if one.mode != "pad" and not (one.need or one.lacks_a_batch or one.has_lone_row)]
    assert plain and not any(map(why_to_pad, plain))
