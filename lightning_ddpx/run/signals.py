"""SIGTERM. Its handler only notes it, and the ranks stop together at their next vote."""

import time


class Terminated(Exception):
    """Raised on every rank at the same batch, once any has received SIGTERM."""


class Sigterm:
    def __init__(self) -> None:
        self.received_at: float | None = None
        self._is_heard_of = False

    @property
    def is_pending(self) -> bool:
        return self.received_at is not None or self._is_heard_of

    def note(self) -> None:
        if self.received_at is None:
            self.received_at = time.monotonic()

    def hear(self) -> None:
        """Another rank has received it, so this one must wait for the next vote."""
        self._is_heard_of = True

    def stop(self) -> Terminated:
        """All ranks have heard of it. They may now take their time over a last checkpoint."""
        self.received_at, self._is_heard_of = None, False
        return Terminated()
