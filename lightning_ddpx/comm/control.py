"""The control plane, on which the ranks agree what to do next.

Every collective starts with a round, in which each rank sends all others a small CPU message that says which call it is
in. Calls that differ become an error that names them, where the data plane would hang or mix up tensors. Only
calls that have become routine go without a round. A vote whose outcome is all but certain is *deferred*: a rank sends
its message and works on, and settles the vote before it next needs another rank.
"""

import pickle
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import torch

from lightning_ddpx._torch import group_named
from lightning_ddpx.comm.agree import first_difference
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
from lightning_ddpx.comm.routine import Entry, Routine

if TYPE_CHECKING:
    from lightning_ddpx.comm.team import Team

_REQUESTERS: "weakref.WeakSet[object]" = weakref.WeakSet()  # not a team's, since they outlive a process group


def add_requester(requester: object) -> None:
    """While it lives, this rank may make a request in the middle of any forward or backward."""
    _REQUESTERS.add(requester)


def has_requesters() -> bool:
    return bool(_REQUESTERS)


@dataclass(slots=True)
class _Started(Generic[Facts]):
    """A call that this rank has entered."""

    call: Call[Facts]
    facts: Any
    detail: Hashable
    members: tuple[int, ...] = ()
    rider: Any = None
    is_lazy: bool = False
    answers: Answers[Facts] | None = None
    listeners: list[Callable[[Answers[Facts]], None]] = field(default_factory=list)  # of a deferred call


class _Round(NamedTuple):
    """One that this rank has begun."""

    started: _Started[Any]
    message: Message
    sent: bytes
    receive: Callable[[], list[bytes]]


class Control:
    def __init__(self, team: "Team") -> None:
        self.call = "the first collective call"  # the name of the last one entered
        self.rounds = 0
        self.position = 0  # rounds and calls without one. It is the same on every rank, so it numbers the calls
        self.joint_calls = 0  # those that this rank has made, without requests
        self.is_waiting = False  # in a round
        self._team = team
        self._open: _Round | None = None
        self._deferred: _Started[Any] | None = None
        self._carrier: _Started[Any] | None = None  # the last deferred call that another may ride on
        self._routine = Routine()

    @property
    def expects_calls(self) -> bool:
        """Whether the others count on this rank's next calls, so that it must not make a request on its own."""
        return self._routine.next_entry is not None

    @property
    def has_deferred(self) -> bool:
        return self._deferred is not None and not self._deferred.is_lazy

    def expected_facts(self, call: Call[Facts]) -> Facts | None:
        self.finish_deferred()
        entry = self._routine.next_entry
        return call.unpack(entry.facts) if entry is not None and entry.name == call.name else None

    def exchange(
        self, call: Call[Facts], facts: Facts | None, detail: Hashable, members: tuple[int, ...] = ()
    ) -> Answers[Facts]:
        self.finish_deferred()
        if call.repeats and self._routine.take(Entry(call.name, call.pack(facts)), detail):
            self.skip_round(call)
            answers = Answers.same_for_all(self._team.size, facts, detail)
            if not self._counts(call):
                answers.facts = {rank: facts for rank in answers.facts if rank != self._team.rank}  # type: ignore[misc]
            return answers
        started = self._enter(call, facts, detail, members)
        self._begin_round(started)
        return self._finish(started)

    def skip_round(self, call: Call[Any]) -> None:
        """Enter a call that every rank is known to make now."""
        self.call = call.name
        self.position += 1
        self.joint_calls += 1

    def forget_routine(self) -> None:
        """All ranks call it together, when the calls that they have learned are unlikely to come again."""
        self._routine.forget()

    def follow(self) -> None:
        """Stand in for one round of a subgroup."""
        self._send(_Started(_FOLLOW, None, None))
        self._end_round()

    # Deferred calls

    def defer(
        self, call: Call[Facts], facts: Facts, then: Callable[[Answers[Facts]], None], is_carrier: bool = False
    ) -> None:
        """Enter `call` and do not wait. `then` runs before this rank's next call or transfer.

        A carrier's message is held until `send_held`, so that `ride` can add to it.
        """
        self.finish_deferred()
        self._deferred = started = self._enter(call, facts, None)
        started.listeners.append(then)
        if is_carrier:
            self._carrier = started
        else:
            self._begin_round(started)

    def start_alone(self, call: Call[None], rider: Any, then: Callable[[Answers[Any]], None]) -> None:
        """For a rider that has found no carrier. Other ranks may start it later, so `settle` does not wait for it."""
        self.finish_deferred()
        self._deferred = started = self._enter(call, None, None)
        started.rider, started.is_lazy, started.listeners = rider, True, [then]
        self._begin_round(started)

    def ride(self, rider: Any, then: Callable[[Answers[Any]], None]) -> bool:
        """Send `rider`, which is not None, without a round of its own. False on every rank if none could.

        `then` finds it in `riders`, which has None for a rank whose carrier had left.
        """
        carrier, self._carrier = self._carrier, None
        if carrier is not None and carrier is self._deferred and self._open is None:
            carrier.rider = rider
            carrier.listeners.append(then)
            self._begin_round(carrier)
            return True
        self._team.settle()
        if carrier is None or carrier.answers is None or not any(one is not None for one in carrier.answers.riders):
            return False
        then(carrier.answers)
        return True

    def send_held(self) -> None:
        if self._deferred is not None and self._open is None:
            self._begin_round(self._deferred)

    def settle(self) -> None:
        if self.has_deferred:
            self.finish_deferred()

    def finish_deferred(self) -> None:
        if (world := self._team.world) is not self._team:
            world.control.settle()
        if (started := self._deferred) is None:
            return
        self.send_held()
        self._deferred = None
        answers = self._finish(started)
        while started.listeners:
            started.listeners.pop(0)(answers)

    def forget_deferred(self) -> None:
        """For a step that has failed. Its round must still end before the next, but nothing follows from it."""
        if self._deferred is not None:
            self._deferred.listeners.clear()

    # A round

    def _enter(
        self, call: Call[Facts], facts: Facts | None, detail: Hashable, members: tuple[int, ...] = ()
    ) -> _Started[Facts]:
        self._leave_routine()
        self.joint_calls += call.repeats or not isinstance(call.idle, Request)
        return _Started(call, facts, detail, members)

    def _finish(self, started: _Started[Facts]) -> Answers[Facts]:
        """Wait for the others. A call of theirs that must go first is served, and this one is then made again."""
        while started.answers is None:
            started.answers = self._end_round()
            if started.answers is None:
                self._begin_round(started)
        return started.answers

    def _counts(self, call: Call[Any]) -> bool:
        return call.filler is Filler.COUNTS or self._team.step.counts_own_rows

    def _leave_routine(self) -> None:
        for name, facts in self._routine.leave():
            call = call_named(name)
            self.call = name
            self.position += 1
            self._stand_in(call, Answers.same_for_all(self._team.size, call.unpack(facts)))

    def _begin_round(self, started: _Started[Any]) -> None:
        team, world = self._team, self._team.world
        if world is not team and world.step.idle:  # idle ranks wait in a call of all ranks, and are fetched from there
            world.control.exchange(_SUBGROUP, team.name, detail=team.members, members=team.members)
        self._send(started)

    def _send(self, started: _Started[Any]) -> None:
        team, call = self._team, started.call
        self.call, self.is_waiting = call.name, True
        self.rounds += 1
        self.position += 1
        step, reducer, run = team.step, team.overlapping, team.run
        buckets_sent = None if reducer is None else reducer.buckets_sent
        facts = call.pack(started.facts)
        # Idle members of a subgroup wait in a call of all ranks, and would miss its calls that have no round.
        keeps_routine = team.world is team and not (step.is_idle or _REQUESTERS) and (run is None or run.allows_routine)
        message = Message(
            call.name,
            started.detail,
            step.is_idle,
            self._counts(call),
            buckets_sent,
            started.members,
            facts,
            self._routine.taken,
            keeps_routine,
            started.rider,
            run is not None and run.terminated_at is not None,
        )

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
            self._routine.follow(mine, [mine], started.call.repeats)
            return Answers.same_for_all(team.size, started.facts, started.detail, started.rider)
        distinct = {data: Message(*pickle.loads(data)) for data in set(received)}
        if team.run is not None and any(message.has_sigterm for message in distinct.values()):
            team.run.hear_of_sigterm()
        return self._decide(mine, [distinct[data] for data in received])

    def _decide(self, mine: Message, messages: list[Message]) -> Answers[Any] | None:
        # A rank that is behind sends its buckets first. Where they share a queue with other calls, none is behind.
        if (reducer := self._team.overlapping) is not None:
            reducer.send_buckets_up_to(max(message.buckets_sent or 0 for message in messages))

        chosen = resolve(messages)
        if chosen is None:
            raise self._mismatch(messages)
        call, answers = call_named(chosen.name), answers_to(chosen, messages)
        if not (call.repeats and isinstance(call.idle, Request)):  # that one says itself why a rank left the routine
            _check_routines(messages)
        self._routine.follow(chosen, messages, call.repeats)
        if chosen.is_same_call(mine):
            return answers
        self._stand_in(call, answers)
        return None

    @torch.no_grad()
    def _stand_in(self, call: Call[Any], answers: Answers[Any]) -> None:
        assert isinstance(call.idle, StandIn)
        call.idle.act(self._team, answers)

    def _mismatch(self, messages: list[Message]) -> RankError:
        calls = [one.name if one.detail is None else f"{one.name} ({one.detail})" for one in messages]
        receive = self._team.link().start(pickle.dumps(call_site()))
        return RankError(describe_mismatch(calls, [pickle.loads(place) for place in receive()]))


def _check_routines(messages: list[Message]) -> None:
    """Only an idle rank may have stood in for calls that others made."""
    taken = {rank: message.taken for rank, message in enumerate(messages) if not message.is_idle}
    if difference := first_difference(taken):
        raise RankError(
            f"Before {messages[difference.rank].name}, rank {difference.first_rank} and rank {difference.rank} did not "
            "run the same synchronised batch norm layers, broadcasts of buffers, backwards of collectives, and steps "
            f"of a sharded optimizer. Of the usual calls, they made {difference.first[0]} and {difference.other[0]}. "
            "Every rank must run the same layers in the same mode, and backpropagate through the same collectives."
        )


def _join_subgroup(world: "Team", names: Answers[str]) -> None:
    members: Any = names.detail
    if world.rank in members:
        world.subgroup(group_named(names.first)).control.follow()  # type: ignore[arg-type]


_SUBGROUP: Call[str] = Call("a call on a subgroup", filler=Filler.COUNTS, idle=Request(_join_subgroup, Turn.SUBGROUP))
_FOLLOW: Call[None] = Call("the end of the step", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
