"""Means that need only reach their owners."""

import random

import pytest
import torch

from lightning_ddpx.comm.groups import connect
from lightning_ddpx.comm.transports.gloo import PIECE_BYTES
from tests.oracles import assert_same, randn
from tests.ranks import rank

DTYPES = torch.float64, torch.complex128, torch.float16


def draw_buckets(seed, size):
    """For each its dtype, and its spans. Some have no owner, and some are longer than a piece."""
    draw, buckets = random.Random(seed), []
    for _ in range(8):
        spans, start = [], 0
        for _ in range(draw.randint(1, 4)):
            length = draw.choice([0, 1, 7, 50, 60, PIECE_BYTES // 3])
            spans.append((start, start + length, None if draw.random() < 0.05 else draw.randrange(size)))
            start += length
        buckets.append((draw.choices(DTYPES, (4, 1, 1))[0], tuple(spans)))
    return buckets


def term(position, dtype, spans, number):
    return randn(spans[-1][1], seed=10 * position + number, dtype=dtype)


def average(seeds, size, device):
    transport, results = connect(backend="gloo" if device == "cpu" else "nccl").transport(torch.device(device)), []
    for seed in seeds:
        buffers = []
        for position, (dtype, spans) in enumerate(draw_buckets(seed, size)):
            buffers.append(buffer := transport.buffer(spans[-1][1], dtype, torch.device(device)))
            buffer.tensor.copy_(term(position, dtype, spans, rank()))
            buffer.owners = spans
        early = seed % 2 * 3 + 5
        waits = [transport.start_average([buffer], background=True) for buffer in buffers[:early]]
        for wait in [*waits, transport.start_average(buffers[early:], background=False)]:
            wait()
        results.append([buffer.tensor.cpu() for buffer in buffers])
    return results


def assert_owners_have_the_means(pool, device):
    seeds, size = range(6), pool.size
    for number, results in enumerate(pool.run(average, seeds, size, device)):
        for seed in seeds:
            for position, (dtype, spans) in enumerate(draw_buckets(seed, size)):
                mean = sum(term(position, dtype, spans, other).to(torch.complex128) for other in range(size)) / size
                got, tolerance = results[seed][position].to(mean), 1e-2 if dtype == torch.float16 else 1e-12
                for start, stop, _ in (span for span in spans if span[2] in (number, None)):
                    assert_same(got[start:stop], mean[start:stop], tolerance)


@pytest.mark.parametrize("size", [2, 3])
def test_each_owner_gets_the_mean_of_its_spans(ranks, size):
    assert_owners_have_the_means(ranks(size), "cpu")
