"""The pure parts of the control plane, without processes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import (
    Call,
    Filler,
    Idle,
    Message,
    Request,
    StandIn,
    Turn,
    answers_to,
    do_nothing,
    resolve,
)
from lightning_ddpx.comm.step import StepState

JOINT = Call("a test's joint call", filler=Filler.COUNTS, idle=Idle.MUST_CALL).name
FOLLOWED = Call("a test's followed call", filler=Filler.LEFT_OUT, idle=StandIn(do_nothing)).name
REQUESTS = {
    turn: Call(f"a test's {turn.name}", filler=Filler.COUNTS, idle=Request(do_nothing, turn)).name for turn in Turn
}
TURNS = {name: turn for turn, name in REQUESTS.items()}

MESSAGES = st.builds(
    Message,
    name=st.sampled_from([JOINT, FOLLOWED, FOLLOWED, *TURNS]),
    detail=st.sampled_from([None, None, "other"]),
    is_idle=st.booleans(),
    counts=st.booleans(),
    buckets_sent=st.sampled_from([None, 0, 0, 2]),
    members=st.just(()),
    facts=st.integers(),
    rider=st.none(),
)
ROUNDS = st.lists(MESSAGES, min_size=1, max_size=5)


def key(message):
    return message.name, message.detail


@given(ROUNDS)
def test_no_rank_is_taken_through_a_call_that_it_may_not_stand_in_for(messages):
    chosen = resolve(messages)
    if chosen is None:
        assert len(set(map(key, messages))) > 1
        return
    assert chosen in messages
    others = [message for message in messages if key(message) != key(chosen)]
    has_sync_ahead = all(message.buckets_sent is not None for message in messages)
    if chosen.name == JOINT:
        assert not others
    elif chosen.name == FOLLOWED or (TURNS[chosen.name] is Turn.GRADIENT and not has_sync_ahead):
        assert all(message.is_idle for message in others)


@given(ROUNDS, st.randoms(use_true_random=False))
def test_the_kind_of_call_that_goes_next_depends_on_neither_rank_numbers_nor_facts(messages, random):
    shuffled = [message._replace(facts=None, counts=True) for message in random.sample(messages, len(messages))]
    first, second = resolve(messages), resolve(shuffled)
    assert (first and first.name) == (second and second.name)


@given(ROUNDS)
def test_the_most_urgent_request_goes_first(messages):
    turns = {TURNS[message.name] for message in messages if message.name in TURNS} - {Turn.GRADIENT}
    if turns:
        assert resolve(messages).name == REQUESTS[min(turns)]


@given(ROUNDS)
def test_answers_hold_those_who_made_the_call_and_leave_fillers_out(messages):
    answers = answers_to(messages[0], messages)
    makers = {rank: message for rank, message in enumerate(messages) if key(message) == key(messages[0])}
    assert answers.with_fillers == {rank: message.facts for rank, message in makers.items()}
    assert answers.facts == {rank: message.facts for rank, message in makers.items() if message.counts}


@st.composite
def steps(draw):
    """Each rank's calls in one step. Some leave early, any may make requests, and some calls are a subgroup's."""
    size = draw(st.integers(2, 5))
    everyone = tuple(range(size))
    subgroups = st.lists(st.sampled_from(everyone), min_size=1, unique=True).map(lambda ranks: tuple(sorted(ranks)))
    script = draw(st.lists(st.none() | subgroups, max_size=6))
    programs = []
    for rank in everyone:
        length = len(script) if rank == 0 else draw(st.integers(0, len(script)))
        program = []
        for number, members in enumerate(script[:length]):
            for turn in draw(st.lists(st.sampled_from([Turn.NEWS, Turn.READ, Turn.GRADIENT]), max_size=2)):
                program.append(Message(REQUESTS[turn], buckets_sent=0))
            if members is None:
                program.append(Message(FOLLOWED, number, buckets_sent=0))
            elif rank in members:
                program.append(Message(REQUESTS[Turn.SUBGROUP], number, buckets_sent=0, members=members))
        programs.append([*program, Message(JOINT, is_idle=length < len(script), buckets_sent=0)])
    return programs


@given(steps())
def test_every_step_comes_to_its_end_and_each_shared_call_runs_once(programs):
    shared = {message.detail for program in programs for message in program} - {None}
    done = []
    while any(programs):
        chosen = resolve([program[0] for program in programs])
        assert chosen is not None
        done.append(chosen.detail)
        programs = [program[1:] if key(program[0]) == key(chosen) else program for program in programs]
    assert sorted(number for number in done if number is not None) == sorted(shared)


def test_a_call_must_say_what_fillers_and_idle_ranks_do_and_have_a_name_of_its_own():
    for declared in ({}, {"filler": Filler.COUNTS}, {"idle": Idle.MUST_CALL}, {"filler": Filler.COUNTS, "idle": None}):
        with pytest.raises(TypeError):
            Call("a test's careless call", **declared)
    with pytest.raises(ValueError, match="already"):
        Call(JOINT, filler=Filler.COUNTS, idle=Idle.MUST_CALL)


@given(st.dictionaries(st.integers(0, 9), st.integers(0, 3)))
def test_the_first_difference_is_the_first(values):
    difference = first_difference(values, key=lambda value: value % 2)
    ranks = list(values)
    odd_ones = [rank for rank in ranks if (values[rank] - values[ranks[0]]) % 2]
    assert (difference and difference.rank) == (odd_ones[0] if odd_ones else None)
    if difference:
        assert (difference.first_rank, difference.first) == (ranks[0], values[ranks[0]])
        assert difference.other == values[odd_ones[0]]


@given(st.lists(st.booleans(), min_size=1, max_size=6), st.data())
def test_weights_turn_the_mean_of_all_ranks_into_that_of_the_active_ones(has_batch, data):
    ranks = range(len(has_batch))
    active, fillers = (tuple(rank for rank in ranks if has_batch[rank] is wanted) for wanted in (True, False))
    members = data.draw(st.lists(st.sampled_from(ranks), min_size=1, unique=True))
    step = StepState(len(ranks), active, fillers).within(members)
    mean = sum(step.weight_of(number) * (rank + 1) for number, rank in enumerate(members)) / len(members)
    counted = [rank + 1 for rank in members if has_batch[rank]]
    assert mean == pytest.approx(sum(counted) / max(len(counted), 1))
