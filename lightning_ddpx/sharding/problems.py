"""Makes bad input on one rank the same error on every rank."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lightning_ddpx.comm.team import Team

T = TypeVar("T")
Problem = tuple[type[Exception], str] | None
_KINDS = (FileNotFoundError, OSError, IndexError, TypeError, ValueError, RuntimeError, MemoryError)


def attempt(step: Callable[[], T], alone: bool = False) -> tuple[T, Problem]:
    """The result, which is None if there is a problem. A process that is `alone` just raises."""
    try:
        return step(), None
    except _KINDS as error:
        if alone:
            raise
        return None, (next(kind for kind in _KINDS if isinstance(error, kind)), str(error))  # type: ignore[return-value]


def raise_first(call: str, problems: Sequence[Problem]) -> None:
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise problem[0](f"{call}, on rank {rank}: {problem[1]}")


def together(
    team: Team | None, call: str, step: Callable[[], T], tell: Callable[[T], Any] = lambda _: None
) -> tuple[T, list[Any]]:
    """This rank's result and what each rank tells of its own, if `step` worked on all."""
    result, problem = attempt(step, alone=team is None)
    mine = problem, None if problem else tell(result)
    answers = [mine] if team is None else team.exchange(call, mine)
    raise_first(call, [problem for problem, _ in answers])
    return result, [told for _, told in answers]
