"""The kinds of call that ranks make together, and the rule that says which one goes next. No communication here."""

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    from lightning_ddpx.comm.team import Team

Facts = TypeVar("Facts")


class Filler(enum.Enum):
    """What becomes of the facts and tensors that a filler brings to a call."""

    LEFT_OUT = enum.auto()  # they come from its batch
    COUNTS = enum.auto()  # they are about the rank itself, or about its earlier batches


class Idle(enum.Enum):
    MUST_CALL = enum.auto()  # the call needs every rank to make it, and an error says if one does not


@dataclass(frozen=True)
class StandIn:
    """An idle rank that has not made the call runs `act`, which must take part in all that follows from it."""

    act: Callable[["Team", "Answers[Any]"], object]


class Turn(enum.IntEnum):
    """The order in which requests are served."""

    NEWS = enum.auto()
    READ = enum.auto()
    SUBGROUP = enum.auto()
    GRADIENT = enum.auto()  # only where a sync lies ahead, since it must arrive between zero_grad and the step


@dataclass(frozen=True)
class Request(StandIn):
    """Some ranks may make the call alone. Every other, idle or not, runs `act` from whichever call it waits in."""

    turn: Turn


class Call(Generic[Facts]):
    """A kind of call, declared once at the top of the module that makes it.

    Args:
        name: Tells it from all others, and is shown in errors.
        facts: A NamedTuple class, if the facts are one. They then travel as a plain tuple, which is shorter.
        repeats: Whether it may go without a round once it is routine. Its stand-in must then work from the facts alone.
    """

    def __init__(
        self,
        name: str,
        *,
        filler: Filler,
        idle: Idle | StandIn,
        facts: type[Facts] | None = None,
        repeats: bool = False,
    ) -> None:
        if not isinstance(filler, Filler) or not isinstance(idle, Idle | StandIn):
            raise TypeError(f"The call {name!r} must say what becomes of a filler, and what an idle rank does.")
        if name in _BY_NAME:
            raise ValueError(f"There is already a call named {name!r}.")
        self.name, self.filler, self.idle, self.repeats = name, filler, idle, repeats
        self._facts = facts
        _BY_NAME[name] = self

    def pack(self, facts: Any) -> Any:
        return facts if self._facts is None else tuple(facts)

    def unpack(self, packed: Any) -> Facts:
        return packed if self._facts is None else self._facts(*packed)


_BY_NAME: dict[str, Call[Any]] = {}  # since only a call's name travels


def call_named(name: str) -> Call[Any]:
    return _BY_NAME[name]


@dataclass(slots=True)
class Answers(Generic[Facts]):
    """What the ranks said in one call. Ranks that only stood in have no entry, and equal facts may be one object."""

    facts: dict[int, Facts]  # by rank, without the fillers if the call leaves them out
    with_fillers: dict[int, Facts]  # for checking arguments, which must fit on a filler too
    distinct: dict[int, Facts]  # as `with_fillers`, but of ranks that sent the same message only the first
    detail: Hashable = None
    riders: Sequence[Any] = ()  # of those messages

    @classmethod
    def same_for_all(cls, size: int, facts: Any, detail: Hashable = None, rider: Any = None) -> "Answers[Any]":
        everyones = dict.fromkeys(range(size), facts)
        return cls(everyones, everyones, {0: facts}, detail, [rider])

    def values(self) -> list[Facts]:
        return list(self.facts.values())

    @property
    def first(self) -> Facts:
        return next(iter(self.with_fillers.values()))


class Message(NamedTuple):
    """What one rank sends in one round."""

    name: str
    detail: Hashable = None  # two calls of one kind are different calls if this differs
    is_idle: bool = False
    counts: bool = True
    buckets_sent: int | None = None  # None if no gradient sync lies ahead
    members: tuple[int, ...] = ()  # of a request that must wait until these ranks have made it too, or are idle
    facts: Any = None
    taken: tuple[int, int] = (0, 0)  # the calls that the rank has made without a round, as `Routine` counts them
    keeps_routine: bool = True  # whether it will make the calls that follow as the others do
    rider: Any = None  # the facts of another call, which has no round of its own
    has_sigterm: bool = False  # told at once, so that no rank goes on into another step

    def is_same_call(self, other: "Message") -> bool:
        return self.name == other.name and self.detail == other.detail


def resolve(messages: Sequence[Message]) -> Message | None:
    """A message of the call that all ranks now take part in, or None if they are out of step.

    Every rank has the same messages, and so comes to the same result. Those in another call make it again afterwards.
    """
    if _are_one_call(messages):
        return messages[0]

    requests = [(turn, rank) for rank in range(len(messages)) if (turn := _turn_of(messages[rank], messages))]
    if requests:
        _, rank = min(requests)
        return messages[rank]

    leading = [message for message in messages if not message.is_idle]
    if leading and _are_one_call(leading) and isinstance(call_named(leading[0].name).idle, StandIn):
        return leading[0]
    return None


def answers_to(chosen: Message, messages: Sequence[Message]) -> Answers[Any]:
    call = call_named(chosen.name)
    riders: list[Any] = []
    answers: Answers[Any] = Answers({}, {}, {}, chosen.detail, riders)
    unpacked: dict[int, Any] = {}  # by the id of the message, since ranks that said the same share one
    for rank, message in enumerate(messages):
        if id(message) not in unpacked:
            if not message.is_same_call(chosen):
                continue
            unpacked[id(message)] = answers.distinct[rank] = call.unpack(message.facts)
            riders.append(message.rider)
        facts = answers.with_fillers[rank] = unpacked[id(message)]
        if message.counts:
            answers.facts[rank] = facts
    return answers


def do_nothing(team: "Team", answers: Answers[Any]) -> None:
    """Stands in for a call that is over once its messages have arrived."""


def _are_one_call(messages: Sequence[Message]) -> bool:
    return all(map(messages[0].is_same_call, messages))


def _turn_of(message: Message, messages: Sequence[Message]) -> Turn | None:
    """None unless it is a request that can be served now."""
    request = call_named(message.name).idle
    if not isinstance(request, Request):
        return None
    if request.turn is Turn.GRADIENT and any(other.buckets_sent is None for other in messages):
        return None
    if not all(messages[rank].is_idle or messages[rank].is_same_call(message) for rank in message.members):
        return None
    return request.turn
