"""SIGTERM. Its handler only notes it, and the ranks stop together at their next vote."""

import time


class Terminated(Exception):
    """Raised on every rank at the same batch, once any has received SIGTERM."""


class Sigterm:
    def __init__(self) -> None:
        self.received_at: float | None = None

    @property
    def is_pending(self) -> bool:
        return self.received_at is not None

    def note(self) -> None:
        if self.received_at is None:
            self.received_at = time.monotonic()

    def stop(self) -> Terminated:
        """All ranks have heard of it. They may now take their time over a last checkpoint."""
        self.received_at = None
        return Terminated()
