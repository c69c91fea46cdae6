"""The control plane, on which the ranks agree what to do next.

Every collective starts with a round, in which each rank sends all others a small CPU message that says which call it is
in. Calls that differ become an error that names them, where the data plane would hang or mix up tensors.
"""

import pickle
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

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

Receive = Callable[[], list[Any]]


@dataclass(slots=True)
class Started(Generic[Facts]):
    """A call that this rank has entered."""

    call: Call[Facts]
    facts: Any
    detail: Hashable
    members: tuple[int, ...] = ()
    answers: Answers[Facts] | None = None


class Control:
    def __init__(self, team: "Team") -> None:
        self.call = "the first collective call"  # the name of the last one entered
        self.rounds = 0  # the same on every rank, so it numbers the calls
        self.joint_calls = 0  # those that this rank has made, without requests
        self.is_waiting = False  # in a round
        self._team = team
        self._open: tuple[Started[Any], Receive] | None = None

    def exchange(self, call: Call[Facts], facts: Facts | None = None, detail: Hashable = None) -> Answers[Facts]:
        """Enter `call` with the other ranks, and return what each has said."""
        return self.finish(self.start(call, facts, detail))

    def start(
        self, call: Call[Facts], facts: Facts | None = None, detail: Hashable = None, members: tuple[int, ...] = ()
    ) -> Started[Facts]:
        """Send this rank's message, and do not wait. Until `finish`, only gradient buckets may use the data plane."""
        if self._open is not None:  # rounds end in the order in which they began
            self.finish(self._open[0])
        self.joint_calls += not isinstance(call.idle, Request)
        started = Started(call, call.pack(facts), detail, members)
        self._begin_round(started)
        return started

    def finish(self, started: Started[Facts]) -> Answers[Facts]:
        """Wait for the others. A call of theirs that must go first is served, and this one is then made again."""
        while started.answers is None:
            chosen, answers = self._end_round()
            if chosen.name == started.call.name and chosen.detail == started.detail:
                started.answers = answers
            else:
                self._stand_in(chosen, answers)
                self._begin_round(started)
        return started.answers

    def follow(self) -> None:
        """Stand in for one round of a subgroup."""
        self._send(Started(_FOLLOW, None, None))
        chosen, answers = self._end_round()
        self._stand_in(chosen, answers)

    def _begin_round(self, started: Started[Any]) -> None:
        team, world = self._team, self._team.world
        if world is not team and world.step.idle:  # idle ranks wait in a call of all ranks, and are fetched from there
            summons = world.control.start(_SUBGROUP, team.name, detail=team.members, members=team.members)
            world.control.finish(summons)
        self._send(started)

    def _send(self, started: Started[Any]) -> None:
        self.call, self.is_waiting = started.call.name, True
        self.rounds += 1
        step, reducer = self._team.step, self._team.overlapping
        # A subgroup of only fillers keeps their rows, on which the user's code depends. No result of it counts.
        is_left_out = step.is_filler and started.call.filler is Filler.LEFT_OUT and not step.has_only_fillers
        message = Message(
            name=started.call.name,
            detail=started.detail,
            is_idle=step.is_idle,
            counts=not is_left_out,
            buckets_sent=None if reducer is None else reducer.buckets_sent,
            members=started.members,
            facts=started.facts,
        )
        self._open = started, self._share(tuple(message))

    def _end_round(self) -> tuple[Message, Answers[Any]]:
        assert self._open is not None
        (_, receive), self._open = self._open, None
        messages = [Message(*fields) for fields in receive()]
        self.is_waiting = False

        # NCCL needs the same order of calls on every rank, so a rank that is behind sends its buckets first.
        reducer = self._team.overlapping
        if reducer is not None and (count := max(message.buckets_sent or 0 for message in messages)):
            reducer.send_buckets_up_to(count)

        chosen = resolve(messages)
        if chosen is None:
            raise self._mismatch(messages)
        return chosen, answers_to(chosen, messages)

    def _stand_in(self, chosen: Message, answers: Answers[Any]) -> None:
        idle = call_named(chosen.name).idle
        assert isinstance(idle, StandIn)
        with torch.no_grad():
            idle.act(self._team, answers)

    def _share(self, value: Any) -> Receive:
        """Start sending `value` to every rank. The result waits for theirs."""
        team = self._team
        link = team.link()
        start = time.perf_counter()
        receive_bytes = link.start(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        sending_seconds = time.perf_counter() - start

        def receive() -> list[Any]:
            start = time.perf_counter()
            received = receive_bytes()
            values = [value if rank == team.rank else pickle.loads(data) for rank, data in enumerate(received)]
            team.meter.add_wait(sending_seconds + time.perf_counter() - start)
            return values

        return receive

    def _mismatch(self, messages: list[Message]) -> RankError:
        calls = [one.name if one.detail is None else f"{one.name} ({one.detail})" for one in messages]
        places = self._share(call_site())()
        return RankError(describe_mismatch(calls, places))


def _join_subgroup(world: "Team", names: Answers[str]) -> None:
    members: Any = names.detail
    if world.rank in members:
        world.subgroup(group_named(names.first)).control.follow()  # type: ignore[arg-type]


_SUBGROUP: Call[str] = Call("a call on a subgroup", filler=Filler.COUNTS, idle=Request(_join_subgroup, Turn.SUBGROUP))
_FOLLOW: Call[None] = Call("the end of the step", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
