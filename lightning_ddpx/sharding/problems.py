"""Makes bad input to a table on one rank the same error on every rank."""

from collections.abc import Callable
from typing import TypeVar

from lightning_ddpx.comm.agree import Explain, Problem, fail_together
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.team import Team

T = TypeVar("T")

_CHECK: Call[Problem] = Call("checking a DistEmbedding's input", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_KINDS = (FileNotFoundError, OSError, IndexError, TypeError, ValueError, RuntimeError, MemoryError)


def bad_input(team: Team, where: str) -> Explain:
    """A process that works alone raises the error as it is."""

    def explain(error: Exception) -> Problem | None:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
        if kind is None or team.size == 1:
            return None
        return Problem(kind, f"{where}, on rank {team.rank}: {error}")

    return explain


def together(team: Team, where: str, step: Callable[[], T]) -> T:
    """This rank's result, if `step` worked on all."""
    return fail_together(lambda problem: team.exchange(_CHECK, problem, where).values(), step, bad_input(team, where))
