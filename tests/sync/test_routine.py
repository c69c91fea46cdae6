"""Synchronised batch norm's calls need no round once they repeat. Ranks that leave the routine stay right or raise."""

import contextlib
import gc
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_ddpx import DistEmbedding, DistributedDataParallel
from lightning_ddpx._torch import store_of
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.sync.batchnorm import synchronize_batch_norm
from tests.oracles import assert_same, gradients, randn, share
from tests.package import LambdaCallback
from tests.ranks import Ranks, rank
from tests.rotation import seeds
from tests.trainer.jobs import Regression, X, deal, own, steps_of, train_alone, trainer

pytestmark = pytest.mark.usefixtures("float64")
USUAL = [0, 1, 2]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(4))

    def forward(self, x, route=USUAL):
        for number in route:
            x = self.blocks[number](x)
        return x


@contextlib.contextmanager
def wrapped_stack(device="cpu", **options):
    gc.collect()  # a table that an earlier test has left would keep every call to its round
    synchronize_batch_norm(model := Stack().to(device))
    with contextlib.closing(DistributedDataParallel(model, bucket_size_mb=1e-5, **options)) as wrapper:
        yield wrapper


def draw_steps(seed):
    """For each step, the ranks' numbers of rows and the layers that all run. Those change now and then."""
    draw = random.Random(seed)
    size, route, steps = draw.choice([2, 3]), USUAL, []
    for _ in range(14):
        if draw.random() < 0.25:
            route = draw.choice([USUAL, USUAL[:2], [*USUAL, 3], [0, 3, 2], [0, 0, 1]])
        counts = [draw.randrange(4) for _ in range(size)]
        counts[draw.randrange(size)] += 2
        steps.append((counts, route))
    return steps, {"broadcast_buffers": draw.random() < 0.5, "grad_sync": draw.choice(["overlapped", "synchronous"])}


def train_drawn(seed, backend, device="cpu"):
    steps, options = draw_steps(seed)
    with wrapped_stack(device, backend=backend, **options) as wrapper:
        for number, (counts, route) in enumerate(steps):
            rows = share(randn(sum(counts), 4, seed=number), counts, rank()).to(device)
            (wrapper(rows, route).sin().sum() * len(counts)).backward()
    return gradients(wrapper.module), wrapper.module.cpu().state_dict()


def train_drawn_alone(seed):
    model, (steps, _) = Stack(), draw_steps(seed)
    for number, (counts, route) in enumerate(steps):
        model(randn(sum(counts), 4, seed=number), route).sin().sum().backward()
    return [(gradients(model), model.state_dict())] * len(counts)


@pytest.mark.parametrize("seed", seeds(40, usual=4))
def test_layers_and_rows_may_change_from_step_to_step(ranks, backend, seed):
    want = train_drawn_alone(seed)
    torch.testing.assert_close(ranks(len(want)).run(train_drawn, seed, backend), want, atol=1e-8, rtol=1e-8)


def leave_routine(how):
    with wrapped_stack() as wrapper:
        for step in range(5):
            leaves = step == 4 and rank() == 1
            route = {"skips the last": [0, 1], "swaps two": [0, 2, 1]}.get(how, USUAL) if leaves else USUAL
            first, second = (wrapper.module(randn(3, 4, seed=seed + rank()), route) for seed in (0, 2))
            if leaves and how == "has no backward through them":
                first = wrapper.module.blocks[0][0].weight
            (second if leaves and how == "backpropagates another call" else first).sum().backward()


@pytest.mark.parametrize(
    "how", ["skips the last", "swaps two", "has no backward through them", "backpropagates another call"]
)
def test_a_rank_that_leaves_the_routine_alone_is_an_error_on_all(ranks, how):
    assert all("batch norm" in message or "batchnorm" in message for message in ranks(2).errors(leave_routine, how))


def end_with_a_fresh_empty_tensor():
    gc.collect()
    synchronize_batch_norm(layer := nn.BatchNorm1d(4))
    for step in range(5):
        rows = torch.empty(0, 4) if rank() and step == 4 else randn(3, 4, seed=rank()).requires_grad_()
        layer(rows).sin().sum().backward()
        find_team().prepare("auto")  # any round
    return rows.grad


def test_a_rank_without_rows_keeps_the_routine_though_its_input_needs_no_gradient(ranks):
    nn.BatchNorm1d(4)(rows := randn(3, 4).requires_grad_()).sin().sum().backward()
    assert_same(ranks(2).run(end_with_a_fresh_empty_tensor), [rows.grad, None])


class Normalized(Regression):
    """`twist` is what happens late in the epoch, on rank 1 alone."""

    def __init__(self, twist=None):
        super().__init__(seed=0)
        self.stack, self.twist = Stack(), twist
        self.table = DistEmbedding(randn(3, 4)).requires_grad_(False) if twist == "looks up" else None

    def forward(self, rows):
        hidden = self.stack(X.to(self.device)[rows], [0])
        if self.is_twisted("looks up"):
            self.table([0])
        return self.head(self.body(self.stack(hidden, [1, 2]))).squeeze(1)

    def training_step(self, rows, index):
        return None if self.is_twisted("returns None") else super().training_step(rows, index)

    def on_before_backward(self, loss):
        if self.is_twisted("logs") or self.is_twisted("logs and reads"):
            self.log("lone", 7.0, sync_dist=True)
        if self.is_twisted("logs and reads"):
            dict(self.trainer.callback_metrics)  # reading them must not send it either

    def is_twisted(self, twist):
        return twist == self.twist and rank() == 1 and self.global_step == 4


def fit_normalized(twist=None, sync_batchnorm=True, accelerator="cpu", **strategy):
    gc.collect()
    model, rounds = Normalized(twist), []
    note = LambdaCallback(on_train_batch_end=lambda *_: rounds.append(find_team().control.rounds))
    job = trainer(strategy, accelerator=accelerator, sync_batchnorm=sync_batchnorm, callbacks=note, max_epochs=1)
    job.fit(model, own(deal((7, 7), 3)))
    weights = {name: value for name, value in model.state_dict().items() if "table" not in name}
    return weights, rounds[-1] - rounds[-2], job.callback_metrics.get("lone")


def fit_normalized_alone(twist=None):
    def loss(model, index, batches):
        return model.losses(torch.cat(list(batches.values()))).mean()

    steps = steps_of(deal((7, 7), 3))
    if twist == "returns None":
        del steps[4][1]
    return train_alone(Normalized(), steps, loss, epochs=1)


@pytest.mark.parametrize("broadcast_buffers", [True, False])
def test_batch_norm_adds_no_round_to_a_regular_step(ranks, backend, broadcast_buffers):
    options = {"backend": backend, "broadcast_buffers": broadcast_buffers}
    (_, without, _), _ = ranks(2).run(fit_normalized, sync_batchnorm=False, **options)
    for weights, rounds, _ in ranks(2).run(fit_normalized, **options):
        assert_same(weights, fit_normalized_alone())
        assert rounds == without


def rounds_under_accumulation(sync_batchnorm):
    gc.collect()
    rounds = []
    note = LambdaCallback(on_train_batch_end=lambda *_: rounds.append(find_team().control.rounds))
    job = trainer(sync_batchnorm=sync_batchnorm, callbacks=note, max_epochs=1, accumulate_grad_batches=4)
    job.fit(Normalized(), own(deal((16, 16))))
    return rounds[-1] - rounds[-9]


def test_nor_does_it_under_accumulation(ranks):
    assert ranks(2).run(rounds_under_accumulation, True) == ranks(2).run(rounds_under_accumulation, False)


@pytest.mark.parametrize("twist", ["returns None", "logs", "logs and reads", "looks up"])
def test_one_rank_may_still_do_something_of_its_own(ranks, backend, twist):
    for weights, _, logged in ranks(2).run(fit_normalized, twist, backend=backend):
        assert_same(weights, fit_normalized_alone(twist))
        assert logged == (7 if twist.startswith("logs") else None)


def penalty_of(call, rows):
    (slope,) = torch.autograd.grad(call(rows.requires_grad_()).sin().sum(), rows, create_graph=True)
    return slope.square().sum()


def train_with_a_penalty(counts, device="cpu"):
    with wrapped_stack(device) as wrapper:
        for _ in range(3):
            (penalty_of(wrapper, share(randn(7, 4), counts, rank()).to(device)) * len(counts)).backward()
    return gradients(wrapper.module)


def train_with_a_penalty_alone():
    (3 * penalty_of(model := Stack(), randn(7, 4))).backward()
    return gradients(model)


@pytest.mark.parametrize("counts", [(3, 4), (0, 5, 2)])
def test_a_gradient_penalty_is_that_of_one_process(ranks, counts):
    want = train_with_a_penalty_alone()
    assert_same(ranks(len(counts)).run(train_with_a_penalty, counts), [want] * len(counts), 1e-7)


def fit_with_a_table_from_an_earlier_group():
    model, store = Normalized("looks up"), dist.PrefixStore("second", store_of(dist.group.WORLD))
    number = rank()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=number, world_size=2)
    trainer(sync_batchnorm=True, max_epochs=1).fit(model, own(deal((7, 7), 3)))
    return {name: value for name, value in model.state_dict().items() if "table" not in name}


def test_a_table_keeps_the_rounds_after_the_process_group_is_replaced():
    pair = Ranks(2)
    try:
        assert_same(pair.run(fit_with_a_table_from_an_earlier_group), [fit_normalized_alone()] * 2)
    finally:
        pair.stop()
