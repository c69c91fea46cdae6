"""SIGTERM, and a scheduler's request to requeue. Handlers only note them, and the ranks act at their next vote."""

import enum
import math
import time
from collections.abc import Callable, Iterable

from lightning_ddpx.comm.team import DEFAULT_GRACE_SECONDS

_ECHO_SECONDS = 1.0  # a scheduler's one signal does not reach all ranks at the same instant


class Terminated(Exception):
    """Raised on every rank at the same batch, once any has received SIGTERM."""


class Wish(enum.IntFlag):
    """What a rank asks for in a vote."""

    NOTHING = 0
    REQUEUE = enum.auto()
    STOP = enum.auto()


class Signals:
    def __init__(self) -> None:
        self.grace_period = DEFAULT_GRACE_SECONDS
        self.has_gradients: Callable[[], bool] = bool  # that a checkpoint would lose
        self.has_other_weights: Callable[[], bool] = bool  # than those that are trained, as for a validation
        self.requeue: Callable[[], None] = lambda: None  # saves, with all ranks
        self.is_stopping = False
        self._received_at: dict[Wish, float] = {}
        self._heard = Wish.NOTHING
        self._requeued_at = -math.inf

    @property
    def terminated_at(self) -> float | None:
        return self._received_at.get(Wish.STOP)

    @property
    def is_pending(self) -> bool:
        """Then this rank must wait for the next vote."""
        return bool(self._received_at or self._heard)

    @property
    def is_requeuing(self) -> bool:
        return self._requeued_at == math.inf

    def note(self, wish: Wish) -> bool:
        """For a handler. False if it is no news."""
        now = time.monotonic()
        is_echo = wish is Wish.REQUEUE and now < self._requeued_at + _ECHO_SECONDS
        if self.is_stopping or is_echo or wish in self._received_at:
            return False
        self._received_at[wish] = now
        return True

    def hear(self, wish: Wish) -> None:
        """Another rank has received it."""
        self._heard |= wish

    def vote(self, between_batches: bool = False) -> int:
        """Between training batches, an accumulation gets half the grace period to come to its optimizer step."""
        if not self.is_pending or self.has_other_weights():
            return 0
        received = self._received_at.copy()  # a handler may add to it
        if between_batches and self.has_gradients():
            return sum(wish for wish, at in received.items() if time.monotonic() - at > self.grace_period / 2)
        return int(self._heard | sum(received))

    def act(self, votes: Iterable[int]) -> None:
        """All ranks call it together, with the same votes."""
        wishes = [Wish(vote) for vote in votes if vote]
        if any(Wish.REQUEUE in wish for wish in wishes):
            self._requeued_at, self._heard = math.inf, self._heard & ~Wish.REQUEUE
            self._received_at.pop(Wish.REQUEUE, None)
            self.requeue()
            self._requeued_at = time.monotonic()
        if any(Wish.STOP in wish for wish in wishes):
            self.stop()
            raise Terminated

    def stop(self) -> None:
        """All ranks have heard of SIGTERM. They may now take their time over a last checkpoint."""
        self.is_stopping, self._received_at, self._heard = True, {}, Wish.NOTHING
