"""The control plane, on which the ranks agree what to do next.

Every collective starts with a round, in which each rank sends all others a small CPU message that says which call it is
in. Calls that differ become an error that names them, where the data plane would hang or mix up tensors.
"""

import pickle
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import torch

from lightning_ddpx._torch import group_named
from lightning_ddpx.comm.calls import (
    Answers,
    Call,
    Facts,
    Filler,
    Idle,
    Message,
    Request,
    StandIn,
    Turn,
    answers_to,
    call_named,
    resolve,
)
from lightning_ddpx.comm.reports import RankError, call_site, describe_mismatch

if TYPE_CHECKING:
    from lightning_ddpx.comm.team import Team


@dataclass(slots=True)
class Started(Generic[Facts]):
    """A call that this rank has entered."""

    call: Call[Facts]
    facts: Any
    detail: Hashable
    members: tuple[int, ...] = ()
    answers: Answers[Facts] | None = None


class _Round(NamedTuple):
    """One that this rank has begun."""

    started: Started[Any]
    message: Message
    sent: bytes
    receive: Callable[[], list[bytes]]


class Control:
    def __init__(self, team: "Team") -> None:
        self.call = "the first collective call"  # the name of the last one entered
        self.rounds = 0  # the same on every rank, so it numbers the calls
        self.joint_calls = 0  # those that this rank has made, without requests
        self.is_waiting = False  # in a round
        self._team = team
        self._open: _Round | None = None

    def start(
        self, call: Call[Facts], facts: Facts | None = None, detail: Hashable = None, members: tuple[int, ...] = ()
    ) -> Started[Facts]:
        """Send this rank's message, and do not wait. Until `finish`, only gradient buckets may use the data plane."""
        if self._open is not None:  # rounds end in the order in which they began
            self.finish(self._open.started)
        self.joint_calls += not isinstance(call.idle, Request)
        started = Started(call, facts, detail, members)
        self._begin_round(started)
        return started

    def finish(self, started: Started[Facts]) -> Answers[Facts]:
        """Wait for the others. A call of theirs that must go first is served, and this one is then made again."""
        while started.answers is None:
            started.answers = self._end_round()
            if started.answers is None:
                self._begin_round(started)
        return started.answers

    def follow(self) -> None:
        """Stand in for one round of a subgroup."""
        self._send(Started(_FOLLOW, None, None))
        self._end_round()

    def _begin_round(self, started: Started[Any]) -> None:
        team, world = self._team, self._team.world
        if world is not team and world.step.idle:  # idle ranks wait in a call of all ranks, and are fetched from there
            summons = world.control.start(_SUBGROUP, team.name, detail=team.members, members=team.members)
            world.control.finish(summons)
        self._send(started)

    def _send(self, started: Started[Any]) -> None:
        team, call = self._team, started.call
        self.call, self.is_waiting = call.name, True
        self.rounds += 1
        step, reducer = team.step, team.overlapping
        # A subgroup of only fillers keeps their rows, on which the user's code depends. No result of it counts.
        counts = not step.is_filler or call.filler is Filler.COUNTS or step.has_only_fillers
        buckets_sent = None if reducer is None else reducer.buckets_sent
        facts = call.pack(started.facts)
        message = Message(call.name, started.detail, step.is_idle, counts, buckets_sent, started.members, facts)

        sent = pickle.dumps(tuple(message), pickle.HIGHEST_PROTOCOL)
        link = team.link()
        start = time.perf_counter()
        self._open = _Round(started, message, sent, link.start(sent))
        team.meter.add_wait(time.perf_counter() - start)

    def _end_round(self) -> Answers[Any] | None:
        """None if another call went first, for which this rank has stood in."""
        assert self._open is not None
        started, mine, sent, receive = self._open
        self._open = None
        team = self._team
        start = time.perf_counter()
        received = receive()
        team.meter.add_wait(time.perf_counter() - start)
        self.is_waiting = False

        if mine.counts and received.count(sent) == team.size:  # the usual round, in which all say the same
            facts = dict.fromkeys(range(team.size), started.facts)
            return Answers(facts, facts, started.detail)
        return self._settle(mine, [Message(*pickle.loads(data)) for data in received])

    def _settle(self, mine: Message, messages: list[Message]) -> Answers[Any] | None:
        # NCCL needs the same order of calls on every rank, so a rank that is behind sends its buckets first.
        if (reducer := self._team.overlapping) is not None:
            reducer.send_buckets_up_to(max(message.buckets_sent or 0 for message in messages))

        chosen = resolve(messages)
        if chosen is None:
            raise self._mismatch(messages)
        answers = answers_to(chosen, messages)
        if chosen.is_same_call(mine):
            return answers
        stand_in = call_named(chosen.name).idle
        assert isinstance(stand_in, StandIn)
        with torch.no_grad():
            stand_in.act(self._team, answers)
        return None

    def _mismatch(self, messages: list[Message]) -> RankError:
        calls = [one.name if one.detail is None else f"{one.name} ({one.detail})" for one in messages]
        receive = self._team.link().start(pickle.dumps(call_site()))
        return RankError(describe_mismatch(calls, [pickle.loads(place) for place in receive()]))


def _join_subgroup(world: "Team", names: Answers[str]) -> None:
    members: Any = names.detail
    if world.rank in members:
        world.subgroup(group_named(names.first)).control.follow()  # type: ignore[arg-type]


_SUBGROUP: Call[str] = Call("a call on a subgroup", filler=Filler.COUNTS, idle=Request(_join_subgroup, Turn.SUBGROUP))
_FOLLOW: Call[None] = Call("the end of the step", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
