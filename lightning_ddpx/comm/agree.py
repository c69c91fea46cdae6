"""How ranks that have the same facts come to the same error. No communication happens here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Problem(NamedTuple):
    """An error that one rank has found, and sends to the others in place of raising it."""

    kind: type[Exception]
    message: str  # names the rank


# What to tell the others of an error, or None for one that this rank raises at once.
Explain = Callable[[Exception], Problem | None]


@dataclass(frozen=True)
class Difference(Generic[T]):
    first_rank: int
    first: T
    rank: int
    other: T


def attempt(step: Callable[[], T], explain: Explain) -> tuple[T, Problem | None]:
    """The result is None if there is a problem, which the caller passes on to `raise_first` on every rank."""
    try:
        return step(), None
    except Exception as error:
        problem = explain(error)
        if problem is None:
            raise
        return None, problem  # type: ignore[return-value]


def raise_first(problems: Iterable[Problem | None]) -> None:
    for problem in problems:
        if problem is not None:
            raise problem.kind(problem.message)


def fail_together(share: Callable[[Problem | None], Iterable[Any]], step: Callable[[], T], explain: Explain) -> T:
    """This rank's result, if `step` worked on every rank. `share` returns what each rank passed to it."""
    result, problem = attempt(step, explain)
    raise_first(share(problem))
    return result


def first_apart(values: Mapping[int, T | None], are_apart: Callable[[T, T], bool]) -> Difference[T] | None:
    """As `first_difference`, for values that may differ by rounding. Ranks with None are passed over."""
    known = [(rank, value) for rank, value in values.items() if value is not None]
    for rank, other in known[1:]:
        if are_apart(known[0][1], other):
            return Difference(*known[0], rank, other)
    return None


def first_difference(values: Mapping[int, T], key: Callable[[T], Any] = lambda value: value) -> Difference[T] | None:
    """Of values by rank, the first whose `key` is not that of the first rank's."""
    if not values:
        return None
    items = iter(values.items())
    first_rank, first = next(items)
    expected = key(first)
    for rank, other in items:
        if other is not first and key(other) != expected:
            return Difference(first_rank, first, rank, other)
    return None
