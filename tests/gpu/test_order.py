"""NCCL pairs collectives by their order alone, and a rank that has launched one may block until its peers have."""

import contextlib
import dataclasses
import gc
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from lightning_ddpx import DistributedDataParallel, GradientSynchronizer, all_reduce_with_grad
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.sync.batchnorm import synchronize_batch_norm
from tests.gpu.devices import Through, on_cpu
from tests.oracles import assert_same, gradients, randn
from tests.ranks import rank
from tests.rotation import seeds
from tests.trainer.jobs import Regression, X, deal, own, sgd, steps_of, train_alone, trainer

LAYERS, SECTIONS, STEPS = 5, 3, 5
TINY = {"bucket_size_mb": 1e-5}


def blocking(gradient):
    torch.cuda.empty_cache()  # as cudnn.benchmark and the allocator's second try do
    return gradient


def summed(gradient):
    dist.all_reduce(total := gradient.clone())
    return total


class Sections(nn.Module):
    """Between the sections, all ranks communicate in backward. Those tensors are as large as a bucket."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(LAYERS))

    def forward(self, x, route, joints):
        x = x.clone().requires_grad_()
        for section, joint in zip(route, joints, strict=True):
            x = self.section(x, *section) * 1
            if joint == "hook":
                x.register_hook(summed)
            elif joint == "function":
                x = Through.apply(x, summed)
            else:
                x = Through.apply(all_reduce_with_grad(x), blocking)
        return x

    def section(self, x, numbers, is_hidden):
        def run(x):
            return x + sum(self.layers[number](Through.apply(x, blocking) if x.is_cuda else x) for number in numbers)

        return (checkpoint(run, x, use_reentrant=True) if is_hidden else run(x)).tanh()


def draw_job(seed):
    draw = random.Random(seed)
    size, hidden = draw.choice([2, 3]), [draw.random() < 0.3 for _ in range(SECTIONS)]
    usual = [[0], [1, 2], [3, 4]]

    def section(numbers):
        other = draw.choice([numbers[::-1], numbers[1:], draw.sample(range(LAYERS), draw.randrange(3))])
        return other if draw.random() < 0.25 else numbers

    routes = [[list(zip(map(section, usual), hidden, strict=True)) for _ in range(size)] for _ in range(STEPS)]
    return routes, [draw.choice(["hook", "function", "ours"]) for _ in range(SECTIONS)], draw.random() < 0.3


def train_sections(routes, joints, has_hook=False):
    model, seen = Sections().cuda(), []
    with contextlib.closing(DistributedDataParallel(model, **TINY)) as wrapper:
        if has_hook:
            wrapper.register_comm_hook(None, allreduce_hook)
        for step in routes:
            model.zero_grad()
            wrapper(randn(4, 4, seed=rank()).cuda(), step[rank()], joints).sin().sum().backward()
            seen.append(gradients(model))
    return seen


def sections_alone(routes, joints):
    model = Sections()
    rows = [randn(4, 4, seed=number).requires_grad_() for number in range(len(routes))]
    for position, joint in enumerate(joints):
        rows = [model.section(x, *route[position]) for x, route in zip(rows, routes, strict=True)]
        total = sum(rows)
        rows = [total if joint == "ours" else x.detach() + (total - total.detach()) for x in rows]
    (sum(x.sin().sum() for x in rows) / len(rows)).backward()
    return gradients(model)


@pytest.mark.parametrize("seed", seeds(120, usual=10))
def test_collectives_and_waits_in_backward_never_meet_a_bucket(gpus, seed):
    routes, joints, has_hook = draw_job(seed)
    want = [sections_alone(step, joints) for step in routes]
    size = len(routes[0])
    assert_same(gpus(size).run(train_sections, routes, joints, has_hook), [want] * size)


def test_ranks_may_use_the_same_layers_in_different_orders(gpus):
    joints = ["function"] * 3
    step = [[(numbers, False) for numbers in route] for route in ([[0], [1, 2], [3, 4]], [[3], [1, 2], [0, 4]])]
    assert_same(gpus(2).run(train_sections, [step] * 2, joints), [[sections_alone(step, joints)] * 2] * 2)


class TwoHeads(Sections):
    def forward(self, x, action):
        hidden = Through.apply(self.layers[0](x), action)
        return self.layers[3](hidden), self.layers[4](hidden)


def train_two_heads():
    with contextlib.closing(DistributedDataParallel(TwoHeads().cuda(), **TINY)) as wrapper:
        sum(wrapper(randn(4, 4, seed=rank()).cuda(), blocking)[: 2 - rank()]).sum().backward()
    return gradients(wrapper.module)


def test_one_ranks_loss_may_leave_an_output_unused(gpus):
    model = TwoHeads()
    (sum(sum(model(randn(4, 4, seed=one), torch.clone)[: 2 - one]).sum() for one in (0, 1)) / 2).backward()
    assert_same(gpus(2).run(train_two_heads), [gradients(model)] * 2)


def with_a_head_outside(model, forward, number):
    """Rank 0's backward starts with a gradient, and rank 1's with a collective."""
    hidden = forward(randn(4, 4, seed=number).to(model.layers[0].weight.device), torch.clone)[0]
    loss = (Through.apply(hidden, summed) if hidden.is_cuda else hidden * 2).sum()
    return loss if number else loss + model.layers[4].weight.square().sum()


def train_with_a_head_outside():
    with contextlib.closing(DistributedDataParallel(TwoHeads().cuda(), **TINY)) as wrapper:
        with_a_head_outside(wrapper.module, wrapper, rank()).backward()
    return gradients(wrapper.module)


def test_no_rank_waits_for_the_vote_in_front_of_the_wrappers_outputs(gpus):
    model = TwoHeads()
    (sum(with_a_head_outside(model, model, number) for number in (0, 1)) / 2).backward()
    assert_same(gpus(2).run(train_with_a_head_outside), [gradients(model)] * 2)


class Recomputed(nn.Module):
    """With the clamp, backward recomputes the batch norm before the offset's gradient arrives, and otherwise after."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.offset = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Parameter(torch.ones(4))

    def forward(self, x, clamps):
        def block(x):
            output = self.net(x) + self.offset
            return output.clamp(-99, 99) if clamps else output

        return checkpoint(block, x, use_reentrant=False).sin().sum()


def train_recomputed():
    gc.collect()  # a table that an earlier test has left would keep batch norm's rounds
    synchronize_batch_norm(model := Recomputed().cuda())
    with contextlib.closing(DistributedDataParallel(model, **TINY)) as wrapper:
        for step in range(5):
            wrapper(randn(8, 4).chunk(2)[rank()].cuda(), clamps=step == 4 and rank() == 0).backward()
    return gradients(model)


def test_one_ranks_extra_operation_may_move_a_checkpoints_collectives(gpus):
    (2.5 * (model := Recomputed())(randn(8, 4), False)).backward()
    assert_same(gpus(2).run(train_recomputed), [gradients(model)] * 2)


class Halfway(Regression):
    """In the middle of backward, it calls `action`."""

    def __init__(self, action=None, seed=None, skips=False):
        super().__init__(seed)
        self.action, self.skips = action, skips

    def forward(self, rows):
        hidden = self.body(X.to(self.device)[rows])
        return self.head(Through.apply(hidden, self.action) if self.action else hidden).squeeze(1)

    def training_step(self, rows, index):
        return None if self.skips and rank() and index == 2 else super().training_step(rows, index)


def with_a_barrier(gradient):
    dist.barrier()
    return gradient


def fit_halfway(action, counts, skips=False, uneven="auto"):
    model = Halfway(action, skips=skips)
    trainer(TINY | {"uneven": uneven}, accelerator="cuda").fit(model, own(deal(counts)))
    return model.state_dict()


@pytest.mark.parametrize("action", [blocking, with_a_barrier])
@pytest.mark.parametrize("counts", [(4, 3), (1, 4, 3)])
def test_no_bucket_leaves_early_beside_a_filler(gpus, action, counts):
    want = train_alone(Regression(0), steps_of(deal(counts)))
    assert_same(gpus(len(counts)).run(fit_halfway, action, counts), [want] * len(counts))


def test_no_bucket_leaves_early_beside_an_idle_rank(gpus):
    steps = steps_of(deal((4, 4)))
    del steps[2][1]
    assert_same(gpus(2).run(fit_halfway, blocking, (4, 4), skips=True), [train_alone(Regression(0), steps)] * 2)


def test_a_collective_that_would_mix_in_a_fillers_rows_names_the_setting(gpus):
    assert all('uneven="pad"' in message for message in gpus(2).errors(fit_halfway, summed, (4, 3)))


def fit_with_torchs_batch_norm():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(Regression(norm=True))
    trainer(TINY, accelerator="cuda").fit(model, torch.utils.data.DataLoader(range(15), batch_size=4))
    return model.state_dict()


def test_torchs_own_batch_norm_trains_on_a_padded_epoch(gpus):
    def loss(model, index, rows):
        return model.losses(rows).mean()

    want = train_alone(Regression(0, norm=True), [torch.arange(8), torch.arange(8, 16) % 15], loss)
    assert_same(gpus(2).run(fit_with_torchs_batch_norm), [want] * 2, 1e-9)


def sync_by_hand():
    model, synchronizer = Sections().cuda(), GradientSynchronizer("overlapped", **TINY)
    synchronizer.prepare(model.parameters())
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(synchronizer.add_gradient)
    for numbers in ([0, 1, 2], [0, 1, 2][: 3 - rank()]):
        model.zero_grad()
        model.section(randn(4, 4, seed=rank()).cuda().requires_grad_(), numbers, False).sum().backward()
        synchronizer.sync_all()
    return gradients(model)


def test_a_sync_by_hand_holds_back_no_bucket_while_it_waits(gpus):
    model = Sections()
    (sum(model.section(randn(4, 4, seed=one), [0, 1, 2][: 3 - one], False).sum() for one in (0, 1)) / 2).backward()
    assert_same(gpus(2).run(sync_by_hand), [gradients(model)] * 2)


@dataclasses.dataclass
class Output:
    loss: torch.Tensor


class Deep(Regression):
    """Notes how many buckets have left when backward reaches the first layer."""

    def __init__(self, kind):
        super().__init__(seed=0)
        self.kind, self.sent = kind, []
        self.layers = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
        self.body[0].weight.register_hook(lambda _: self.sent.append(find_team().overlapping.buckets_sent))

    def forward(self, rows):
        hidden = self.body(X.to(self.device)[rows])
        for _ in range(rank() if self.kind == "lengths differ" else 0):
            hidden = hidden * 1
        hidden = (
            checkpoint(self.layers, hidden, use_reentrant=True) if self.kind == "reentrant" else self.layers(hidden)
        )
        output = self.head(hidden).squeeze(1)
        return Output(output) if self.kind == "dataclass" else output


def buckets_sent_early(kind, has_trainer):
    model = Deep(kind)
    if has_trainer:
        trainer(TINY, accelerator="cuda").fit(model, own(deal((2, 2))))
        return model.sent
    with contextlib.closing(DistributedDataParallel(model.cuda(), **TINY)) as wrapper:
        for _ in range(4):
            output = wrapper(torch.arange(2))
            (output.loss if kind == "dataclass" else output).sum().backward()
    return model.sent


@pytest.mark.parametrize(
    ("kind", "has_trainer"),
    [(kind, has_trainer) for kind in ("plain", "lengths differ", "reentrant") for has_trainer in (True, False)]
    + [("dataclass", False)],
)
def test_buckets_overlap_backward_in_regular_steps(gpus, kind, has_trainer):
    for sent in gpus(2).run(buckets_sent_early, kind, has_trainer):
        assert len(sent) == 4 and min(sent[1:]) >= 8, sent


class Compiled(Regression):
    def __init__(self):
        super().__init__(seed=0)
        self.body = nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 400), nn.Linear(400, 5))

    def training_step(self, batch, index):
        return self.head(self.body(batch)).square().mean()

    forward = training_step


def fit_compiled(has_trainer, bucket_size_mb):
    """How many buckets had left as each compiled graph's backward began."""
    torch.compiler.reset()
    model, sent, batch = Compiled(), [], X[2 * rank() :][:2]

    def backend(graph, inputs):
        def run(*arguments):
            outputs = graph(*arguments)
            outputs[0].register_hook(lambda _: sent.append(find_team().overlapping.buckets_sent))
            return outputs

        return run

    options = {"bucket_size_mb": bucket_size_mb}
    if has_trainer:
        trainer(options, accelerator="cuda").fit(torch.compile(model, backend=backend), own([[batch]] * 2))
    else:
        optimizer = sgd(model.cuda().parameters())
        with contextlib.closing(DistributedDataParallel(model, **options)) as wrapper:
            for _ in range(2):
                optimizer.zero_grad()
                torch.compile(wrapper, backend=backend)(batch.cuda(), 0).backward()
                optimizer.step()
    return sent[len(sent) // 2 :], on_cpu(model.state_dict())


@pytest.mark.parametrize(("has_trainer", "bucket_size_mb"), [(True, 0.5), (False, 25)])
def test_a_compiled_model_is_cut_so_that_its_buckets_overlap(gpus, has_trainer, bucket_size_mb):
    want = train_alone(Compiled(), [X[:4]], lambda model, index, batch: model(batch, index))
    for sent, weights in gpus(2).run(fit_compiled, has_trainer, bucket_size_mb):
        assert len(sent) > 1 and sent[0] == 0 and sent[-1] > 0, sent
        assert_same(weights, want)


def fail_to_compile():
    def backend(graph, inputs):
        raise ValueError("no such kernel")

    model = torch.compile(nn.Linear(4, 4).cuda(), backend=backend)
    with (
        contextlib.closing(DistributedDataParallel(model)) as wrapper,
        pytest.warns(match="optimize_ddp = False"),
        pytest.raises(RuntimeError, match="no such kernel"),
    ):
        wrapper(X.cuda())


def test_an_error_of_the_compiler_says_how_to_keep_the_graph_whole(gpus):
    gpus(2).run(fail_to_compile)
