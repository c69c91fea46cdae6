"""The gloo transport, on both sides of the size up to which a collective takes one hop."""

import os
import sys
import threading
from pathlib import Path

import pytest
import torch

from lightning_ddpx.comm.connection import _Arrival, _has_core
from lightning_ddpx.comm.groups import connect, disconnect
from lightning_ddpx.comm.transports.gloo import ONE_HOP_BYTES
from tests.oracles import randn
from tests.ranks import rank

CPU = torch.device("cpu")
ORACLES = {"sum": torch.sum, "min": torch.amin, "max": torch.amax, "product": torch.prod}


def gloo():
    return connect(backend="gloo").transport(CPU)


def shapes(size, dtype):
    most = ONE_HOP_BYTES // (size - 1) // dtype.itemsize
    return [(), (3, 5), (most,), (most + 1,)]


def term(shape, dtype, number):
    return (2 * randn(*shape, seed=number)).clamp(-4, 4).to(dtype)


def reduce_each(size, dtype, op):
    tensors = [term(shape, dtype, rank()) for shape in shapes(size, dtype)]
    for tensor in tensors:
        gloo().reduce(tensor, op)
    return tensors


@pytest.mark.rotate
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
@pytest.mark.parametrize("op", ORACLES)
def test_a_reduction_is_right_and_the_same_bits_everywhere(ranks, size, dtype, op):
    first, *others = ranks(size).run(reduce_each, size, dtype, op)
    for position, shape in enumerate(shapes(size, dtype)):
        want = ORACLES[op](torch.stack([term(shape, dtype, number).double() for number in range(size)]), 0)
        tolerance = 4 * torch.finfo(dtype).eps if dtype.is_floating_point else 0
        torch.testing.assert_close(first[position].double(), want, rtol=tolerance, atol=tolerance)
        assert all(torch.equal(other[position], first[position]) for other in others)


def average_large_halves(numel):
    buffer = gloo().buffer(numel, torch.float16, CPU)
    buffer.tensor.fill_(3 * 2**14 + 3 * 2**11 * rank())
    gloo().start_average([buffer], background=True)()
    return buffer.tensor.unique().tolist()


@pytest.mark.parametrize("numel", [5, ONE_HOP_BYTES])
def test_a_mean_in_half_precision_does_not_overflow(ranks, numel):
    assert ranks(3).run(average_large_halves, numel) == [[3 * 2**14 + 3 * 2**11]] * 3


def gather_rows(counts):
    return gloo().gather(randn(counts[rank()], 2, seed=rank()), counts)


@pytest.mark.parametrize("counts", [(2, 2, 2), (3, 0, 1), (1, ONE_HOP_BYTES // 16, 0)])
def test_a_gather_of_any_shares(ranks, counts):
    want = torch.cat([randn(count, 2, seed=number) for number, count in enumerate(counts)])
    assert all(torch.equal(got, want) for got in ranks(3).run(gather_rows, counts))


def policies_of_new_threads():
    disconnect()
    before = set(Path("/proc/self/task").iterdir())
    gloo()
    new = set(Path("/proc/self/task").iterdir()) - before
    # Not by their names, which torch 2.8 does not set.
    gloos = {int(thread.name) for thread in new} - {thread.native_id for thread in threading.enumerate()}
    return set(map(os.sched_getscheduler, gloos)), os.sched_getscheduler(0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_only_gloos_threads_wait_for_their_turn_on_a_core(ranks):
    assert ranks(2).run(policies_of_new_threads) == [({os.SCHED_BATCH}, os.SCHED_OTHER)] * 2


@pytest.mark.parametrize(
    ("places", "has_core"),
    [
        ([("a", {0}), ("b", {0})], True),
        ([("a", {0}), ("a", {1})], True),
        ([("a", {0, 1}), ("a", {0, 1}), ("b", {0, 1})], True),
        ([("a", {0, 1})] * 3, False),
        ([("", set())] * 2, False),
    ],
)
def test_a_rank_spins_only_if_it_has_a_core_to_itself(places, has_core):
    assert _has_core([_Arrival("gloo", *place) for place in places], 0) is has_core
