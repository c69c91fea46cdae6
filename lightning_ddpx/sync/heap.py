"""What we ask of glibc's allocator, which holds CPU tensors. With any other, nothing happens."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# Setting either threshold stops glibc from raising them as it sees fit, so both start from its maximum.
_MMAP_BYTES, _TRIM_BYTES = 32 * 2**20, 64 * 2**20
_kept: list[int] = []


def keep_freed_memory(nbytes: int) -> Callable[[], None]:
    """Keep this much more freed memory for reuse, until the result is called. A user's own settings are left alone.

    Otherwise `zero_grad` hands the gradients' pages to the kernel, and backward faults each of them in again.
    """
    settings = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "GLIBC_TUNABLES"}
    if not nbytes or not _IS_GLIBC or settings & os.environ.keys():
        return lambda: None

    def change(how: Callable[[int], None]) -> None:
        assert _LIBC is not None
        how(nbytes)
        _LIBC.mallopt(_MMAP_THRESHOLD, _MMAP_BYTES)
        _LIBC.mallopt(_TRIM_THRESHOLD, min(_TRIM_BYTES + sum(_kept), 2**31 - 1))

    change(_kept.append)
    return lambda: change(_kept.remove)


def return_freed_memory() -> None:
    if _LIBC is not None and _IS_GLIBC:
        _LIBC.malloc_trim(0)


class GrowthLimit:
    """For work that leaves small blocks between its freed ones in each turn, so that the heap would keep growing.

    Freed pages go back to the kernel only once it has grown, since each then has to be faulted in again.
    """

    def __init__(self, nbytes: int) -> None:
        self._allowed_bytes = nbytes
        self._turns = 0  # since pages last went back
        self._usual_bytes = 0

    def begin_turn(self) -> None:
        if not _IS_GLIBC or self._allowed_bytes < _MMAP_BYTES:  # a single block could add more than that
            return_freed_memory()
            return
        resident_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        if self._turns < 2:  # what one turn needs is no growth
            self._usual_bytes = resident_bytes
        elif resident_bytes > self._usual_bytes + self._allowed_bytes:
            return_freed_memory()
            self._turns = 0
        self._turns += 1
