"""Frees the GPU after a fault. A NCCL kernel whose peers never launch theirs never ends, nor does a wait for it."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from lightning_ddpx._torch import count_collectives, nccl_groups
from lightning_ddpx.comm.reports import Status

log = logging.getLogger("lightning_ddpx")


class Aborter:
    """Aborts only if the ranks have stopped at different collectives. Otherwise a script may go on with its groups."""

    def __init__(self, rank: int, size: int, roll_call: Callable[[], Mapping[int, Status]]) -> None:
        self.launched: dict[str, int] | None = None  # on each NCCL group, once this rank has stopped
        self.aborting_since: float | None = None
        self._rank, self._size, self._roll_call = rank, size, roll_call
        self._lock = threading.Lock()

    def stop(self, fault: str, seconds: float) -> bool:
        """This rank launches nothing more, and the others get `seconds` to say the same. Whether this call aborted."""
        with self._lock:
            if self.launched is not None:
                return False
            groups = nccl_groups()
            self.launched = {group.group_name: count_collectives(group) for group in groups}
            if not groups or self._stop_in_step(self.launched, time.monotonic() + seconds):
                return False
            log.error(f"Rank {self._rank} aborts NCCL, since not all ranks have launched the same collectives: {fault}")
            self.aborting_since = time.monotonic()
            try:
                for group in groups:
                    group.abort()
            finally:
                self.aborting_since = None
            return True

    def _stop_in_step(self, mine: dict[str, int], deadline: float) -> bool:
        while time.monotonic() < deadline:
            answers = self._roll_call()
            stopped = [status.launched for status in answers.values() if status.launched is not None]
            differs = any(count != mine.get(name, count) for theirs in stopped for name, count in theirs.items())
            if differs or len(answers) < self._size:
                return False
            if len(stopped) == self._size:
                return True
        return False
