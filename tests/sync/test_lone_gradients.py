"""Large CPU gradients are averaged where they lie."""

import os
import platform
import subprocess
import sys
from unittest import mock

import pytest
from torch import nn

from lightning_ddpx.sync import heap
from tests.oracles import assert_same, gradients, randn
from tests.ranks import rank
from tests.sync.test_wrapper import MODES, keep_gradients, sync_by_hand, sync_mixed, with_hook, wrapped

pytestmark = pytest.mark.usefixtures("float64")


def all_alone(function, *args):
    with mock.patch("lightning_ddpx.sync.bucket.LONE_BYTES", 1):
        return function(*args)


@pytest.mark.parametrize("mode", MODES)
def test_they_equal_bucketed_gradients(ranks, backend, mode):
    for job in [(sync_mixed, backend, mode), (with_hook, "fp16_compress_hook", mode), (sync_by_hand, mode)]:
        assert_same(ranks(2).run(all_alone, *job), ranks(2).run(*job))


@pytest.mark.parametrize("alias", [False, True])
def test_a_gradient_that_the_user_kept_is_left_alone(ranks, backend, alias):
    job = keep_gradients, backend, "overlapped", alias
    assert_same(ranks(2).run(all_alone, *job)[0][0], ranks(2).run(*job)[0][0])


class Twins(nn.Module):
    """Autograd hands both parameters a view of the same tensor."""

    def __init__(self):
        super().__init__()
        self.one, self.two = nn.Parameter(randn(2**19, seed=1)), nn.Parameter(randn(2**19, seed=2))

    def forward(self, number):
        return ((self.one.view(-1, 2) + self.two.view(-1, 2)) * randn(2**18, 2, seed=number)).sin().sum()


def sync_twins(backend, mode):
    with wrapped(Twins(), backend=backend, grad_sync=mode) as wrapper:
        for _ in range(2):
            wrapper.zero_grad()
            wrapper(rank()).backward()
        return gradients(wrapper.module)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_that_share_memory_are_averaged_once(ranks, backend, mode):
    (sum(map(model := Twins(), range(3))) / 3).backward()
    assert_same(ranks(3).run(sync_twins, backend, mode), [gradients(model)] * 3)


FAULTS = """
import ctypes, resource, runpy, sys

keep_freed_memory = runpy.run_path(sys.argv[1])["keep_freed_memory"]  # an import would load torch
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p

def faults():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        blocks = [ctypes.memset(libc.malloc(2**24), 1, 2**24) for _ in range(8)]
        for block in blocks:
            libc.free(ctypes.c_void_p(block))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

end = keep_freed_memory(2**28)
during = faults()
end()
print(during, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("settings", [{}, {"MALLOC_TRIM_THRESHOLD_": "131072"}])
def test_freed_memory_is_kept_only_for_a_time_and_never_against_a_users_setting(settings):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("MALLOC_", "GLIBC_"))}
    output = subprocess.check_output([sys.executable, "-c", FAULTS, heap.__file__], env=environment | settings)
    during, after = map(int, output.split())
    assert after >= 32  # 128 MiB, even in huge pages
    assert (during < after / 4) == (not settings)
