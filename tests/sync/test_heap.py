import mmap
import platform
from unittest import mock

import pytest

from lightning_ddpx.sync import heap

MIB = 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("allowed", "want"), [(MIB, [1, 2, 3, 4, 5]), (64 * MIB, [0, 0, 0, 1, 1])])
def test_freed_memory_goes_back_once_the_process_has_grown_by_more_than_is_allowed(allowed, want):
    limit, kept, returns = heap.GrowthLimit(allowed), [], []
    with mock.patch.object(heap, "return_freed_memory") as give_back:
        for growth in (100, 40, 40, 100, 0):  # the first turn's is what a turn needs, and so is the one after a return
            limit.begin_turn()
            returns.append(give_back.call_count)
            kept.append(pages := mmap.mmap(-1, growth * MIB + 1))
            pages.write(b"x" * len(pages))
    assert returns == want
