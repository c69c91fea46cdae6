"""A table's dense gradient travels by rows. tests/gpu/test_rows.py runs the same cases on GPUs."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.sync import plan
from lightning_ddpx.sync.rows import PATIENCE
from lightning_ddpx.sync.wrapper import replica_of
from tests.gpu.devices import gpu, host_waits
from tests.oracles import assert_same, gradients
from tests.ranks import rank
from tests.sync.test_wrapper import MODES, wrapped
from tests.trainer import jobs

pytestmark = pytest.mark.usefixtures("float64")

ROWS, WIDTH, STEPS = 600, 5, 3
TABLE_BYTES = ROWS * WIDTH * 8


@contextlib.contextmanager
def any_table_pays():
    with mock.patch.object(plan, "SMALLEST_TABLE_BYTES", 0), mock.patch.dict(plan.LATENCY_BYTES, gloo=0, nccl=0):
        yield


def draw_ids(number, step, device="cpu"):
    """Ranks have different numbers of them. Some repeat, on one rank and between ranks, and 0 is among them."""
    ids = torch.randint(ROWS, (2 + number, 4), generator=torch.Generator().manual_seed(10 * step + number))
    ids[:, 0], ids[0, 1] = 7, 0
    return ids.to(device)


class Plain(nn.Module):
    """Each subclass is one way to use a table. `by_rows` names the devices on which its last step must send rows."""

    by_rows = ("cpu", "cuda")
    make_table = partial(nn.Embedding, ROWS, WIDTH)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = self.make_table(), nn.Linear(WIDTH, 2)

    def forward(self, ids, number):
        return self.head(self.embed(ids, number)).sin().sum()

    def embed(self, ids, number):
        return self.table(ids)

    def prepare(self):
        """Once it is wrapped."""

    def run_step(self, call, no_sync, step):
        self.zero_grad()
        call().backward()


class OnlyOnTheHost(Plain):
    by_rows = ("cpu",)


class Whole(Plain):
    by_rows = ()


class Options(Plain):
    make_table = partial(nn.Embedding, ROWS, WIDTH, padding_idx=0, scale_grad_by_freq=True)


class MaxNorm(Plain):
    make_table = partial(nn.Embedding, ROWS, WIDTH, max_norm=1.0)


class Bag(Plain):
    make_table = partial(nn.EmbeddingBag, ROWS, WIDTH, mode="sum")

    def embed(self, ids, number):
        return self.table(ids, per_sample_weights=ids.double().cos())


class RaggedBag(Plain):
    make_table = partial(nn.EmbeddingBag, ROWS, WIDTH, mode="max", padding_idx=0)

    def embed(self, ids, number):
        return self.table(ids.flatten(), torch.arange(3, device=ids.device).square())


class Positions(Plain):
    """As in BERT, the ids are views of a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("places", torch.arange(ROWS).expand(1, -1), persistent=False)

    def embed(self, ids, number):
        places = self.places[:, : 3 + number]
        return self.table(places) * self.table(places[:, 1:2].expand(len(ids), 3 + number))


class SeveralLookups(Plain):
    def embed(self, ids, number):
        weight = self.table.weight
        return self.table(ids).sum(1) * F.embedding(ids // 2, weight).sum(1) + F.embedding_bag(ids // 3, weight)


class SeveralTables(Plain):
    """The narrow one's odd number of bytes leaves the next one's unaligned."""

    def __init__(self):
        super().__init__()
        self.narrow, self.last = nn.Embedding(ROWS, 1, dtype=torch.float32), nn.Embedding(ROWS, 1)

    def embed(self, ids, number):
        return self.table(ids) + self.last(ids // 2)

    def forward(self, ids, number):
        return super().forward(ids, number) + 6 * self.narrow(ids[0, :3]).sum()


class OneRankSkips(Plain):
    def embed(self, ids, number):
        return self.table(ids) if number else self.head.weight


class NoIds(Plain):
    def embed(self, ids, number):
        return self.table(ids[:0])


class Checkpointed(Plain):
    def embed(self, ids, number):
        return checkpoint(self.table, ids, use_reentrant=False)


class CheckpointedBag(OnlyOnTheHost):
    make_table = Bag.make_table
    embed = Checkpointed.embed


class Reentrant(OnlyOnTheHost):
    def embed(self, ids, number):
        return self.table(ids) + checkpoint(lambda x: x * self.table(ids // 2), self.head.bias[0], use_reentrant=True)


class Compiled(OnlyOnTheHost):
    def embed(self, ids, number):
        return torch.compile(self.table, backend="aot_eager", dynamic=True)(ids)


class Indexed(OnlyOnTheHost):
    def embed(self, ids, number):
        return self.table(ids) + self.table.weight[ids // 2]


class IndexedFirst(OnlyOnTheHost):
    def embed(self, ids, number):
        return self.table.weight[ids // 2] + self.table(ids)


class ManyRepeats(OnlyOnTheHost):
    def embed(self, ids, number):
        return self.table(ids.repeat(100, 1)) / 100


class Tied(Whole):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, ROWS, bias=False)
        self.head.weight = self.table.weight


class TiedInForward(Whole):
    def embed(self, ids, number):
        return self.table(ids) @ self.table.weight.T @ self.table.weight / ROWS


class PenaltyOutside(Whole):
    """The wrapper's outputs do not show it."""

    def run_step(self, call, no_sync, step):
        self.zero_grad()
        (self.table.weight.square().sum() + call()).backward()


class PenaltyOnOneRank(Whole):
    def forward(self, ids, number):
        return super().forward(ids, number) + (self.table.weight.square().sum() if number else 0)


class SparseOnOneRank(Whole):
    def embed(self, ids, number):
        return F.embedding(ids, self.table.weight, sparse=number == 1)


class TensorHook(Whole):
    def prepare(self):
        self.table.weight.register_hook(lambda gradient: gradient + 1)


class ScalingHook(OnlyOnTheHost):
    def prepare(self):
        self.table.weight.register_hook(lambda gradient: gradient * 3)


class HookOnData(Whole):
    def prepare(self):
        self.table.weight.register_hook(lambda gradient: (gradient.data.add_(1), None)[1])


class PostAccumulateHook(Whole):
    def prepare(self):
        self.table.weight.register_post_accumulate_grad_hook(lambda table: (table.grad.data.add_(1), None)[1])


class NodeHook(Whole):
    def embed(self, ids, number):
        rows = self.table(ids)
        rows.grad_fn.register_hook(lambda gradients, _: (gradients[0] + 1,))
        return rows


class ModuleHooks(Plain):
    def prepare(self):
        self.table.register_forward_pre_hook(lambda _, inputs: inputs[0] // 2)
        self.table.register_forward_hook(lambda table, inputs, rows: rows * F.embedding(inputs[0] + 1, table.weight))


class Accumulated(OnlyOnTheHost):
    def run_step(self, call, no_sync, step):
        self.zero_grad()
        with no_sync():
            call(step + 5).backward()
        call().backward()


class AccumulatedThenUnused(OnlyOnTheHost):
    """What the lookup's backward has shown no longer holds at the sync."""

    def run_step(self, call, no_sync, step):
        self.zero_grad()
        loss = call()
        with no_sync():
            loss.backward()
        self.table.weight.grad.data[100:130] += 1
        self.head.bias.sum().backward()


class KeptAsZeros(OnlyOnTheHost):
    def run_step(self, call, no_sync, step):
        self.zero_grad(set_to_none=False)
        call().backward()


class NeverCleared(OnlyOnTheHost):
    def run_step(self, call, no_sync, step):
        call().backward()


class Thawed(Plain):
    def __init__(self):
        super().__init__()
        self.table.requires_grad_(False)

    def run_step(self, call, no_sync, step):
        self.table.requires_grad_(step > 0)
        super().run_step(call, no_sync, step)


class NotFinite(Plain):
    def forward(self, ids, number):
        odd = [torch.inf, torch.nan, -torch.inf][number]
        return super().forward(ids, number) + odd * self.table(ids[1, 1:2]).sum()


def subclasses(kind):
    return [one for child in kind.__subclasses__() for one in (child, *subclasses(child))]


CASES = [Plain, *(case for case in subclasses(Plain) if case not in (OnlyOnTheHost, Whole))]


def run_case(model, number, device, no_sync):
    """Yields before each step, and once at the end."""
    module = getattr(model, "module", model)
    module.prepare()
    for step in range(STEPS):
        ids = {one: draw_ids(number, one, device) for one in (step, step + 5)}
        yield
        module.run_step(lambda one=step, ids=ids: model(ids[one], number), no_sync, step)
    yield


def sync_case(case, mode, on_gpu=False):
    """The last gradients, and the last step's bytes and waits for the GPU."""
    device, meter = gpu() if on_gpu else "cpu", find_team().meter
    backend = "auto" if on_gpu else "gloo"
    with any_table_pays(), wrapped(case().to(device), backend=backend, grad_sync=mode) as wrapper:
        steps = run_case(wrapper, rank(), device, wrapper.no_sync)
        for _ in range(STEPS):
            next(steps)
        before = meter.sent_bytes
        with host_waits() if on_gpu else contextlib.nullcontext([]) as waits:
            next(steps)
        assert not wrapper.module.table.weight.grad.is_sparse
        return gradients(wrapper.module), meter.sent_bytes - before, waits


def mean_of_lone_processes(case, size):
    local = []
    for number in range(size):
        list(run_case(model := case(), number, "cpu", contextlib.nullcontext))
        local.append(gradients(model))
    return {name: sum(one[name] for one in local if one[name] is not None) / size for name in local[0]}


def assert_exact(results, case, device):
    want = mean_of_lone_processes(case, len(results))
    for got, sent_bytes, waits in results:
        torch.testing.assert_close(got, want, atol=1e-10, rtol=0, equal_nan=True)
        assert torch.equal(*(one["table.weight"].view(torch.int64) for one in (got, results[0][0])))
        assert sent_bytes < TABLE_BYTES / 2 if device in case.by_rows else sent_bytes >= TABLE_BYTES
        assert not waits


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_exact_and_the_same_bits_on_all_ranks(ranks, case, mode):
    size = 2 if case is Compiled else 3  # other tests have made those two load the compiler
    assert_exact(ranks(size).run(sync_case, case, mode), case, "cpu")


def follow_a_table(whole_steps):
    """For each step: its bytes, its rounds, and whether the table's gradient had left by the end of backward."""
    model, team, seen = Plain(), find_team(), []
    first = nn.Parameter(torch.ones(1))  # not the wrapper's, and the last to get its gradient
    with any_table_pays(), wrapped(model, backend="gloo") as wrapper:
        for step, is_whole in enumerate(whole_steps):
            model.zero_grad()
            early, has_left = first.sin().sum(), []
            early.register_hook(lambda _, has_left=has_left: has_left.append(model.table.weight.grad is None))
            before = team.meter.sent_bytes, team.control.rounds
            loss = wrapper(draw_ids(rank(), step), rank()) + is_whole * model.table.weight.sum()
            (early + loss).backward()
            seen.append((team.meter.sent_bytes - before[0], team.control.rounds - before[1], *has_left))
    return seen, gradients(model)


def test_rows_add_no_round_and_a_table_that_keeps_going_whole_returns_to_the_buckets(ranks):
    whole_steps = [*[True] * (PATIENCE - 1), False, True, False, *[True] * PATIENCE, True, False]
    model = Plain()
    (sum(model(draw_ids(number, len(whole_steps) - 1), number) for number in range(2)) / 2).backward()
    for number, (seen, got) in enumerate(ranks(2).run(follow_a_table, whole_steps)):
        sent, rounds, has_left = zip(*seen, strict=True)
        assert_same(got, gradients(model))
        assert set(rounds) == {1}
        assert has_left == (False,) * (len(whole_steps) - 2) + (True, True)
        rows = len(draw_ids(number, PATIENCE + 1).unique())
        head_bytes = sent[0] - TABLE_BYTES
        assert sent[PATIENCE + 1] == head_bytes + rows * (WIDTH * 8 + 8) and head_bytes < 200


def send_with_defaults(backend, has_hook):
    model = nn.ModuleDict({"words": nn.Embedding(2**14, 32), "places": nn.Embedding(512, 32)})
    model.update({"tied": nn.Embedding(2**14, 32), "head": nn.Linear(32, 2**14, bias=False)})
    model.head.weight = model.tied.requires_grad_(False).weight
    model.forward = lambda ids: model.words(ids).sum() + model.places(ids % 512).sum()
    meter, sent = find_team().meter, []
    with wrapped(model, backend=backend, bucket_size_mb=25) as wrapper:
        if has_hook:
            wrapper.register_comm_hook(None, allreduce_hook)
        tables = [name for name, one in model.named_parameters() if id(one) in replica_of(wrapper).row_tables()]
        for count in (100, 100 + 10_000 * rank()):
            model.zero_grad()
            before = meter.sent_bytes
            wrapper(torch.arange(count)).backward()
            sent.append(meter.sent_bytes - before)
    return tables, sent, model.words.weight.grad[[0, 100, 10_100], 0].tolist()


@pytest.mark.parametrize("has_hook", [False, True])
def test_by_default_only_few_rows_of_a_large_table_travel_and_only_over_a_network(ranks, backend, has_hook):
    words, places = 2**14 * 256, 512 * 256
    for tables, sent, values in ranks(2).run(send_with_defaults, backend, has_hook):
        assert values == [1, 0.5, 0]
        if backend == "gloo" and not has_hook:
            assert tables == ["words.weight"] and sent == [100 * (256 + 8) + places, words + places]
        else:
            assert not tables


def overflow_on_one_rank(on_gpu=False):
    device, meter = gpu() if on_gpu else torch.device("cpu"), find_team().meter
    model, scaler = Plain().float().to(device), torch.amp.GradScaler(device.type, init_scale=4.0)
    model.head.requires_grad_(False)  # so only the table's rows can tell the other rank
    optimizer, scales = torch.optim.SGD(model.table.parameters(), lr=0.1), []
    with any_table_pays(), wrapped(model, backend="auto" if on_gpu else "gloo") as wrapper:
        before = meter.sent_bytes
        for step in range(2):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = wrapper(draw_ids(rank(), step, device), rank())
            scaler.scale(loss * (1e6 if step and rank() else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    return scales, meter.sent_bytes - before < TABLE_BYTES / 4


def test_an_overflow_in_one_ranks_rows_reaches_every_scaler(ranks):
    assert ranks(2).run(overflow_on_one_rank) == [([4, 2], True)] * 2


class Tokens(jobs.Regression):
    def __init__(self, seed=None, skips=False):
        super().__init__(seed)
        self.table, self.skips = nn.Embedding(ROWS, 4), skips

    def forward(self, rows):
        rows = rows.to(self.head.weight.device)
        return self.head(self.body(self.table(torch.stack([rows, rows % 3])).sum(0))).squeeze(1)

    def training_step(self, rows, index):
        return None if self.skips and (rank(), index) == (1, 0) else super().training_step(rows, index)


def fit_tokens(strategy, accumulate, options):
    model, meter = Tokens(skips=True), find_team().meter
    sent = []
    jobs.override(model, on_train_batch_start=lambda *_: sent.append(meter.sent_bytes))
    with any_table_pays():
        job = jobs.trainer(strategy, accumulate_grad_batches=accumulate, **options)
        job.fit(model, jobs.own(jobs.deal((3, 5))))
    return model.state_dict(), sent[2] - sent[1], sent[-1] - sent[0]


def train_tokens_alone(accumulate):
    steps = jobs.steps_of(jobs.deal((3, 5)))
    del steps[0][1]
    return jobs.train_alone(Tokens(0), steps, accumulate=accumulate)


@pytest.mark.parametrize(("shards", "accumulate"), [(False, 1), (False, 2), (True, 1)])
def test_a_trainer_with_fillers_and_idle_ranks(ranks, shards, accumulate):
    for weights, _, sent in ranks(2).run(fit_tokens, {"backend": "gloo", "shard_optimizer": shards}, accumulate, {}):
        assert_same(weights, train_tokens_alone(accumulate))
        assert sent < TABLE_BYTES
