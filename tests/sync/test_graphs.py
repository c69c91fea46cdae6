"""Draws models whose graph differs between ranks and steps, and compares every gradient with one process's."""

import contextlib
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_ddpx import DistributedDataParallel, all_gather_with_grad
from tests.oracles import assert_same, gradients, randn
from tests.ranks import rank
from tests.rotation import seeds

BLOCKS, STEPS = 6, 4


class Drawn(nn.Module):
    def __init__(self, seed, may_be_sparse=True):
        super().__init__()
        draw = random.Random(seed)
        self.blocks = nn.ModuleList(nn.Linear(4, 4, bias=draw.random() < 0.7) for _ in range(BLOCKS))
        self.blocks[1].weight = self.blocks[draw.choice([0, 1])].weight
        self.table = nn.Embedding(5, 4, sparse=draw.random() < 0.7 and may_be_sparse)
        self.wide = nn.Parameter(torch.randn(4, 9000).T.contiguous().T / 100)  # large, and not contiguous

    def forward(self, x, route):
        x = x.clone().requires_grad_()
        for kind, number in route:
            block = self.blocks[number]
            if kind == "table":
                x = x + self.table(torch.arange(len(x), device=x.device) * number % 5)
            elif kind == "dense table":
                x = x + self.table.weight.mean(0)
            elif kind == "wide":
                x = x + (x @ self.wide).tanh().mean()
            elif kind == "plain":
                x = block(x).tanh()
            else:
                x = checkpoint(block, x, use_reentrant=kind == "reentrant").tanh()
        return x


def draw_job(seed):
    draw = random.Random(seed)
    size, kinds = draw.choice([2, 3]), ["plain"] * 4 + ["table", "dense table", "wide", "reentrant", "checkpoint"]

    def route():
        return [(draw.choice(kinds), draw.randrange(BLOCKS)) for _ in range(draw.randrange(7))]

    def micro_batch():
        common = route()
        return [
            (randn(draw.randrange(4), 4, seed=draw.randrange(999)), common if draw.random() < 0.5 else route(), route())
            for _ in range(size)
        ]

    steps = [
        {
            "frozen": draw.sample(range(BLOCKS), draw.randrange(3)),
            "set_to_none": draw.random() < 0.7,
            "batches": [micro_batch() for _ in range(draw.choice([1, 1, 2, 3]))],
        }
        for _ in range(STEPS)
    ]
    options = {
        "bucket_size_mb": draw.choice([1e-5, 2e-4, 5e-4, 25]),
        "grad_sync": draw.choice(["overlapped", "overlapped", "synchronous"]),
        "backend": draw.choice(["auto", "gloo"]),
    }
    return size, draw.random() < 0.5, steps, options


def train(model, steps, backward):
    seen = []
    for step in steps:
        for number, block in enumerate(model.blocks):
            block.requires_grad_(number not in step["frozen"])
        model.zero_grad(set_to_none=step["set_to_none"])
        for number, batches in enumerate(step["batches"], start=1):
            backward(batches, number == len(step["batches"]))
        seen.append(gradients(model))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= 0.1 * parameter.grad.to_dense()
    return seen


def train_on_ranks(seed, device="cpu"):
    _, gathers, steps, options = draw_job(seed)
    torch.manual_seed(rank())
    model = Drawn(seed, may_be_sparse=device == "cpu").to(device)  # the simulator has no sparse tensors
    model.blocks[5].requires_grad_(False)
    wrapper = DistributedDataParallel(model, **options | ({} if device == "cpu" else {"backend": "nccl"}))

    def backward(batches, is_last):
        x, before, after = batches[rank()]
        with contextlib.nullcontext() if is_last else wrapper.no_sync():
            features = wrapper(x.to(device), before)
            features = all_gather_with_grad(features) if gathers else features
            head(wrapper, features, after).backward()

    with contextlib.closing(wrapper):
        return train(model, steps, backward)


def train_with_lone_gradients(seed):
    with mock.patch("lightning_ddpx.sync.bucket.LONE_BYTES", [2**22, 2**22, 2**10, 100][seed % 4]):
        return train_on_ranks(seed)


def head(call, features, route):
    return (features.sin().sum() + 1) * (call(features.new_ones(1, 4), route) * 1).sum() / 4


def train_alone(seed):
    size, gathers, steps, _ = draw_job(seed)
    torch.manual_seed(0)
    model = Drawn(seed)

    def backward(batches, _):
        features = [model(x, before) for x, before, _ in batches]
        features = [torch.cat(features)] * size if gathers else features
        (sum(head(model, one, batch[2]) for one, batch in zip(features, batches, strict=True)) / size).backward()

    return train(model, steps, backward)


def assert_trained_as_one(results, seed):
    first, *others = results
    torch.testing.assert_close(first, train_alone(seed), atol=1e-10, rtol=1e-10)
    for other in others:
        assert_same(other, first, tolerance=0)


@pytest.mark.parametrize("seed", seeds(160, usual=16))
def test_any_graph_gives_the_gradients_of_one_process(ranks, float64, seed):
    assert_trained_as_one(ranks(draw_job(seed)[0]).run(train_with_lone_gradients, seed), seed)
