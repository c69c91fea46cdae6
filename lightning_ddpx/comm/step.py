"""What the ranks know of the current step. `run.lockstep.Lockstep` makes these states, and all others read `team.step`.

A rank is *active* if it runs the step on a batch of its own. A *filler* runs it on a borrowed batch, only to keep pace.
An *idle* rank has nothing more to do in the step, and follows the others through their calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_ddpx.comm.tape import Tape


@dataclass(frozen=True)
class StepState:
    size: int
    # These are the same on every rank.
    contributors: tuple[int, ...]  # the ranks that gradients are averaged over
    fillers: tuple[int, ...] = ()
    idle: tuple[int, ...] = ()
    # These are this rank's, and can change before the others hear of it. A filler that gives no loss is both.
    is_filler: bool = False
    is_idle: bool = False
    tape: Tape | None = None  # while a forward is recorded

    @classmethod
    def regular(cls, size: int) -> "StepState":
        """Every rank is active. It also holds between steps, and outside a run."""
        return cls(size, tuple(range(size)))

    def with_fillers(self, fillers: tuple[int, ...], rank: int) -> "StepState":
        """As `rank` sees it, with all other ranks active."""
        active = tuple(one for one in range(self.size) if one not in fillers)
        return replace(self, contributors=active, fillers=fillers, is_filler=rank in fillers)

    @property
    def has_only_fillers(self) -> bool:
        """This happens in a subgroup."""
        return len(self.fillers) == self.size

    @property
    def counts_own_rows(self) -> bool:
        """A subgroup of only fillers keeps their rows, on which the user's code depends. No result of it counts."""
        return not self.is_filler or self.has_only_fillers

    @property
    def divisor(self) -> int:
        """What the sum of the ranks' gradients is divided by."""
        return len(self.contributors) or self.size

    def weight_of(self, rank: int) -> float:
        """The factor that turns the mean of all ranks' gradients into the mean over the contributors."""
        return 0.0 if rank in self.fillers else self.size / self.divisor

    def within(self, members: Sequence[int]) -> "StepState":
        """As a subgroup of these ranks sees it, with its own rank numbers."""

        def renumber(ranks: Sequence[int]) -> tuple[int, ...]:
            chosen = set(ranks)
            return tuple(number for number, rank in enumerate(members) if rank in chosen)

        return replace(
            self,
            size=len(members),
            contributors=renumber(self.contributors),
            fillers=renumber(self.fillers),
            idle=renumber(self.idle),
        )
