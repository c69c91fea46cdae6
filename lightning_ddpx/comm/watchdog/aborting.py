"""Frees the GPU after a fault. A NCCL kernel whose peers never launch theirs never ends, nor does a wait for it."""

import contextlib
import enum
import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch

from lightning_ddpx._torch import count_collectives, nccl_groups
from lightning_ddpx.comm.reports import Status

if TYPE_CHECKING:
    from lightning_ddpx.comm.team import Run

log = logging.getLogger("lightning_ddpx")


class Abort(enum.Enum):
    """An aborted collective leaves garbage, and the kernels behind it then run on that."""

    AFTER_UPDATE = enum.auto()  # the GPU had finished the optimizer's last step
    IN_UPDATE = enum.auto()  # it had not, so the weights may be garbage too


class Aborter:
    """Aborts only if the ranks have stopped at different collectives. Otherwise a script may go on with its groups."""

    def __init__(self, rank: int, size: int, roll_call: Callable[[], Mapping[int, Status]]) -> None:
        self.launched: dict[str, int] | None = None  # on each NCCL group, once this rank has stopped
        self.aborting_since: float | None = None
        self._rank, self._size, self._roll_call = rank, size, roll_call
        self._lock = threading.Lock()

    def stop(self, fault: str, run: "Run", seconds: float) -> Abort | None:
        """This rank launches nothing more. It waits `seconds` for the others to say so too, and as long for its GPU."""
        with self._lock:
            if self.launched is not None:
                return None
            groups = nccl_groups() if run.device.type == "cuda" else []
            self.launched = {group.group_name: count_collectives(group) for group in groups}
            if not groups:
                return None
            # Equal counts are not enough: a GPU that has failed never runs what its host has launched.
            drain = partial(torch.cuda.synchronize, run.device)
            if self._stop_in_step(self.launched, seconds) and _returns(drain, seconds):
                return None

            log.error(f"Rank {self._rank} aborts NCCL, since not all ranks will finish its collectives: {fault}")
            has_updated = run.last_update is None or _returns(run.last_update.synchronize, seconds)
            self.aborting_since = time.monotonic()
            for group in groups:
                with contextlib.suppress(RuntimeError):  # that of a GPU that has failed would hide the fault
                    group.abort()
            self.aborting_since = None
            return Abort.AFTER_UPDATE if has_updated else Abort.IN_UPDATE

    def _stop_in_step(self, mine: dict[str, int], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            answers = self._roll_call()
            stopped = [status.launched for status in answers.values() if status.launched is not None]
            differs = any(count != mine.get(name, count) for theirs in stopped for name, count in theirs.items())
            if differs or len(answers) < self._size:
                return False
            if len(stopped) == self._size:
                return True
        return False


def _returns(wait: Callable[[], object], seconds: float) -> bool:
    """Whether a wait for the GPU ends in time, and without an error. It gets a thread that can be left behind."""
    has_returned = threading.Event()

    def try_waiting() -> None:
        with contextlib.suppress(RuntimeError):
            wait()
            has_returned.set()

    thread = threading.Thread(target=try_waiting, daemon=True)
    thread.start()
    thread.join(seconds)
    return has_returned.is_set()
