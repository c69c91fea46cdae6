"""Sharded tables and sharded optimizers under the Trainer."""

import math
import os
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddpx import DistEmbedding, predict_in_order
from tests.oracles import assert_same, randn
from tests.package import L, MixedPrecision, StepProfiler, needs_weight_averaging
from tests.ranks import rank
from tests.trainer.jobs import Validated, deal, mean_of_ranks, own, sgd, steps_of, train_alone, trainer
from tests.trainer.test_module import Twins
from tests.trainer.test_strategy import Gan, Thaws, job_of, loader

ADAM = partial(torch.optim.AdamW, lr=0.03)
SHARDED = {"shard_optimizer": True}


def table(layout, sparse=False):
    """`layout` None is the oracle's plain table."""
    if layout is None:
        return nn.Embedding.from_pretrained(randn(13, 5), freeze=False, padding_idx=0, sparse=sparse)
    return DistEmbedding(randn(13, 5), padding_idx=0, sparse=sparse, **layout)


class Coded(Validated):
    def __init__(self, layout=None, optimizer=ADAM, sparse=False, skipped=()):
        super().__init__()
        self.table, self.unused = table(layout, sparse), nn.Linear(2, 2)
        self.wide = nn.Sequential(nn.Linear(5, 3000), nn.Tanh(), nn.Linear(3000, 5, bias=False))
        self.optimizer, self.skipped = optimizer, skipped

    def forward(self, rows):
        codes = self.table(torch.stack([rows % 13, rows % 3], 1)).sum(1)
        return super().forward(rows) + self.wide(codes).mean(1)

    def training_step(self, rows, index):
        return None if (index, rank()) in self.skipped else super().training_step(rows, index)

    def configure_optimizers(self):
        rest = [one for name, one in self.named_parameters() if not name.startswith("head")]
        optimizer = self.optimizer([{"params": rest}, {"params": self.head.parameters(), "lr": 0.01}])
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def fit(size, strategy, layout, make=dict, path=None, save=None, **more):
    """With `size` 1 this is the oracle: a plain table, on one device."""
    model = Coded(None if size == 1 else layout, **make())
    job = trainer(strategy if size > 1 else "auto", **more)
    job.fit(model, loader(size), loader(size, 1), ckpt_path=path)
    if save:
        job.save_checkpoint(save)
    return model.state_dict(), job.callback_metrics["val_loss"]


def with_optimizer(optimizer, **more):
    return partial(dict, optimizer=optimizer, **more)


@pytest.mark.rotate
@pytest.mark.parametrize(
    ("strategy", "layout", "more"),
    [
        ({}, {}, {}),
        (
            {},
            {"round_robin_size": 2},
            {"accumulate_grad_batches": 3, "gradient_clip_val": 0.2, "make": with_optimizer(sgd)},
        ),
        ({}, {"partition_book": [0, 12, 1]}, {"make": with_optimizer(torch.optim.Adagrad, sparse=True)}),
        (SHARDED, None, {}),
        (SHARDED, None, {"accumulate_grad_batches": 3, "make": with_optimizer(sgd)}),
        (SHARDED | {"bucket_size_mb": 25}, None, {"make": with_optimizer(partial(ADAM, fused=True))}),
        (SHARDED, None, {"make": with_optimizer(torch.optim.Adafactor), "gradient_clip_val": 0.2}),
        (SHARDED, {}, {"make": with_optimizer(torch.optim.Adagrad)}),
        (SHARDED, {}, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value", "make": with_optimizer(sgd)}),
        (SHARDED, {}, {"gradient_clip_val": 0.2, "make": with_optimizer(sgd)}),
    ],
)
def test_training_equals_one_unsharded_process(ranks, options, strategy, layout, more):
    want = fit(1, None, None, **more)
    assert_same(ranks(3).run(fit, 3, strategy | options, layout, **more), [want] * 3, 1e-9)


def fit_with_lone_gradients(*args, **more):
    with mock.patch("lightning_ddpx.sync.bucket.LONE_BYTES", 2**14):
        return fit(*args, **more)


@pytest.mark.rotate
@pytest.mark.parametrize("more", [{}, {"accumulate_grad_batches": 3}, {"gradient_clip_val": 0.2}])
def test_large_gradients_reach_their_owners(ranks, options, more):
    more = more | {"make": with_optimizer(plain_sgd)}
    want = fit(1, None, None, **more)
    assert_same(ranks(3).run(fit_with_lone_gradients, 3, SHARDED | options, None, **more), [want] * 3, 1e-9)


SKIPPED = {(1, 1), (2, 0), (2, 2), (3, 2)}


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.002, momentum=0.9)


def fit_unevenly(strategy, sparse, accumulate):
    model = Coded({}, sparse=sparse, skipped=SKIPPED)
    model.configure_optimizers = lambda: plain_sgd(model.parameters())
    trainer(strategy, accumulate_grad_batches=accumulate, gradient_clip_val=0.3).fit(model, own(deal((4, 2, 5))))
    return model.state_dict()


@pytest.mark.rotate
@pytest.mark.parametrize(("strategy", "sparse", "accumulate"), [({}, False, 1), ({}, True, 2), (SHARDED, False, 2)])
def test_ranks_without_a_batch_or_a_loss_still_serve_and_train_their_rows(ranks, options, strategy, sparse, accumulate):
    def loss(model, index, batches):
        batches = {number: rows for number, rows in batches.items() if (index, number) not in SKIPPED}
        return mean_of_ranks(model, index, batches) if batches else None

    model = Coded()
    steps = steps_of(deal((4, 2, 5)))
    want = train_alone(model, steps, loss, accumulate=accumulate, clip=0.3, optimizer=plain_sgd(model.parameters()))
    assert_same(ranks(3).run(fit_unevenly, strategy | options, sparse, accumulate), [want] * 3, 1e-9)


class Choosy(Coded):
    """By turns a rank looks up twice, not at all, or once without using the result."""

    def loss_of(self, rows, turn):
        loss = Validated.forward(self, rows).square().mean()
        if turn % 3 == 2:
            self.table(rows % 13)
        return loss + (self.table(rows % 13) * self.table(rows % 5)).mean() if turn % 3 == 0 else loss

    def training_step(self, rows, index):
        return self.loss_of(rows, index + rank())

    def configure_optimizers(self):
        return sgd(self.parameters())


def fit_choosily(strategy, accumulate):
    trainer(strategy, accumulate_grad_batches=accumulate).fit(model := Choosy({}), own(deal((4, 4, 4))))
    return model.state_dict()


@pytest.mark.rotate
@pytest.mark.parametrize("accumulate", [1, 2])
def test_ranks_may_look_up_different_numbers_of_times(ranks, options, accumulate):
    def loss(model, index, batches):
        return sum(model.loss_of(rows, index + number) for number, rows in batches.items()) / 3

    want = train_alone(Choosy(), steps_of(deal((4, 4, 4))), loss, accumulate=accumulate)
    assert_same(ranks(3).run(fit_choosily, options, accumulate), [want] * 3, 1e-9)


def validate_under_ddp():
    model = Coded()
    model.table = DistEmbedding(shape=(14, 5))
    trainer("ddp").validate(model, loader(2))


def test_stock_ddp_cannot_overwrite_rows_unnoticed(ranks):
    assert all("copied over those of rank 1" in message for message in ranks(2).errors(validate_under_ddp))


class CodedTwins(Twins):
    def __init__(self, layout):
        super().__init__(None if layout is None else 2)
        self.table = table(layout)

    def encode(self, rows):
        a, b = super().encode(rows)
        return a + self.table(rows % 13)[:, :3], b


def fit_in_chunks(size):
    model = CodedTwins({} if size > 1 else None)
    job_of(size).fit(model, DataLoader(range(19), 12 // size), DataLoader(range(13), 12 // size))
    return model.state_dict()


def test_micro_batches_of_different_numbers(ranks):
    assert_same(ranks(3).run(fit_in_chunks, 3), [fit_in_chunks(1)] * 3, 1e-9)


def average_then_evaluate(size):
    model, job = Coded({} if size > 1 else None), job_of(size, callbacks=L.callbacks.WeightAveraging())
    job.fit(model, loader(size), loader(size, 1))
    job = job_of(size)
    scores = [stage(model, loader(size, 7), verbose=False) for stage in (job.validate, job.test)]
    return model.state_dict(), scores, predict_in_order(job, model, loader(size, 2))


@needs_weight_averaging
def test_shards_survive_weight_averaging_and_evaluation(ranks):
    assert_same(ranks(3).run(average_then_evaluate, 3), [average_then_evaluate(1)] * 3, 1e-9)


@pytest.mark.parametrize("make", [dict, with_optimizer(plain_sgd, sparse=True)], ids=["adam", "sparse"])
def test_a_checkpoint_is_an_ordinary_one(ranks, tmp_path, make):
    plain, sharded = tmp_path / "plain.ckpt", tmp_path / "sharded.ckpt"
    fit(1, None, None, make, save=plain, max_epochs=1)
    ranks(2).run(fit, 2, SHARDED, {"round_robin_size": 3}, make, save=sharded, max_epochs=1)
    got, want = (torch.load(path, weights_only=True) for path in (sharded, plain))
    assert_same(got["state_dict"], want["state_dict"], 1e-9)
    states = [
        {i: {k: v.to_dense() for k, v in e.items()} for i, e in one["optimizer_states"][0]["state"].items()}
        for one in (got, want)
    ]
    assert_same(*states, 1e-9)

    unbroken = fit(1, None, None, make)
    assert_same(fit(1, None, None, make, sharded), unbroken, 1e-9)
    for strategy, layout in [(SHARDED, {"partition_book": [9, 0, 4]}), ({}, {}), (SHARDED, None)]:
        assert_same(ranks(3).run(fit, 3, strategy, layout, make, sharded), [unbroken] * 3, 1e-9)
    assert_same(ranks(2).run(resume_under_ddp, make, sharded), [unbroken[0]] * 2, 1e-9)


def resume_under_ddp(make, path):
    model = Coded(None, **make())
    model.unused.requires_grad_(False)
    rows = range(24)
    sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
    trainer("ddp").fit(model, DataLoader(rows, 3, sampler=sampler), ckpt_path=path)
    return model.state_dict()


class Looks(L.Callback):
    def on_save_checkpoint(self, job, model, checkpoint):
        (optimizer,) = checkpoint["optimizer_states"]
        tensors = [
            checkpoint["state_dict"]["table.weight"],
            *(one for entry in optimizer["state"].values() for one in entry.values()),
        ]
        self.whole_tables = sum(one.shape == (13, 5) and not one.is_meta for one in tensors)
        self.state = sum(entry["exp_avg"].numel() for entry in job.optimizers[0].state.values())


def look_at_what_is_held(folder):
    job = trainer(SHARDED, callbacks=(looks := Looks()), enable_checkpointing=True, default_root_dir=folder)
    job.fit(Coded({}), loader(2))
    return looks.whole_tables, looks.state


def test_only_the_writer_holds_the_table_and_each_rank_half_the_state(ranks, tmp_path):
    (whole, first), (none, second) = ranks(2).run(look_at_what_is_held, tmp_path)
    assert (whole, none) == (3, 0)
    assert first + second == sum(one.numel() for one in Coded().parameters()) - 6 and abs(first - second) <= 3000


class Watches(Validated):
    def on_before_optimizer_step(self, optimizer):
        self.head.bias.grad += sum(one.grad.norm() for one in self.parameters())


def fit_kind(size, kind):
    model = kind()
    trainer(SHARDED if size > 1 else "auto").fit(model, loader(size))
    return model.state_dict()


@pytest.mark.parametrize("kind", [Gan, Thaws, Watches])
def test_several_optimizers_late_thawing_and_hooks_that_read_gradients(ranks, kind):
    assert_same(ranks(3).run(fit_kind, 3, kind), [fit_kind(1, kind)] * 3, 1e-9)


def overflow_in_one_shard():
    torch.set_default_dtype(torch.float32)
    model, scaler = Coded({}, plain_sgd).float(), torch.amp.GradScaler("cpu", init_scale=8)
    before = model.state_dict()["table.weight"], []
    model.table.weight.register_hook(
        lambda gradient: gradient * torch.inf if rank() and not model.global_step else None
    )
    model.on_train_batch_end = lambda *_: before[1].append(torch.equal(model.state_dict()["table.weight"], before[0]))
    trainer(plugins=MixedPrecision("16-mixed", "cpu", scaler), max_steps=2).fit(model, loader(2))
    return before[1], scaler.get_scale()


def test_under_16_mixed_all_ranks_skip_a_step_together(ranks):
    assert ranks(2).run(overflow_in_one_shard) == [([True, False], 4)] * 2


class Adapts(torch.optim.SGD):
    def step(self, closure):
        super().step(closure)
        self.param_groups[0]["lr"] = 0.1 / sum(
            one.grad.norm().item() for one in self.param_groups[0]["params"] if one.grad is not None
        )


class Normalises(torch.optim.SGD):
    """Like LARS, and in a class of the user's own."""

    def step(self, closure):
        closure()
        for one in self.param_groups[0]["params"]:
            one.data -= 0 if one.grad is None else 0.01 * one.grad / one.grad.norm()


class NormalisesHead(torch.optim.SGD):
    """Mixes rows only in the second group, as LARS does only where there is weight decay."""

    def __init__(self, groups):
        super().__init__([groups[1] | {"adapts": False}, groups[0] | {"adapts": True}])

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for one in (one for one in group["params"] if one.grad is not None):
                one.data -= 0.01 * one.grad / (one.grad.norm() if group["adapts"] else 1)


class HasModes(torch.optim.SGD):
    def eval(self):
        """As the schedule-free optimizers have."""


class Sly(torch.optim.SGD):
    """Behaves on the small matrices of a trial, and differs between ranks on larger ones."""

    def step(self, closure):
        closure()
        for one in self.param_groups[0]["params"]:
            one.data -= 0 if one.grad is None else (1e-3 if len(one) < 5 else 1e-3 * (1 + rank())) * one.grad


class ClipsByItself(Coded):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)


def fit_refused(strategy, kind, *arguments):
    model = kind(*arguments)
    if kind is Validated:
        model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())
    trainer(strategy).fit(model, loader(2))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((SHARDED, Validated), "cannot shard LBFGS"),
        ((SHARDED, Coded, None, Adapts), "cannot shard Adapts"),
        (({}, Coded, {}, torch.optim.Adafactor), "Adafactor mixes a matrix's rows"),
        (({}, Coded, {}, Normalises), "Normalises mixes a matrix's rows"),
        (({}, Coded, {}, NormalisesHead), "NormalisesHead mixes a matrix's rows"),
        ((SHARDED, Coded, None, HasModes), "its eval()"),
        (({}, Coded, {}, Sly), "The optimizer may need every parameter"),
        (({}, ClipsByItself, {}, sgd), "self.clip_gradients"),
    ],
)
def test_what_cannot_be_right_is_refused(ranks, arguments, words):
    assert all(words in message for message in ranks(2).errors(fit_refused, *arguments))


class Clock:
    """Stands in for `time.perf_counter`. Time passes when any rank says so, whatever the machine's speed."""

    def __init__(self, path):
        self.seconds, self.readings = np.memmap(path, np.float64, "r+"), 0

    def __call__(self):
        self.readings += 1  # a microsecond each, or a wait that spins for a while would spin for ever
        return float(self.seconds[0]) + 1e-6 * self.readings

    def advance(self, seconds):
        self.seconds[0] += seconds


@pytest.fixture
def clock_file(tmp_path):
    np.zeros(1).tofile(tmp_path / "clock")
    return tmp_path / "clock"


def wait_until_blocked(pid):
    """A process that only lacks a core is in state R, and one that lacks the GIL is not in state S for long."""
    times_asleep = 0
    while times_asleep < 5:
        time.sleep(0.01)
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        times_asleep = times_asleep + 1 if state == "S" else 0


def profile(clock_file):
    clock, pids = Clock(clock_file), [None, None]
    dist.all_gather_object(pids, os.getpid())

    def slow_rows(rows):
        if rank() == 1:
            wait_until_blocked(pids[0])
            clock.advance(0.1)
        return torch.tensor(rows)

    job = trainer({"bucket_size_mb": 25}, callbacks=(profiler := StepProfiler()), max_epochs=1)
    with torch.profiler.profile() as trace, mock.patch("time.perf_counter", clock):
        job.fit(Validated(), DataLoader(range(16), 2, collate_fn=slow_rows))
    return profiler.verdict, profiler.means, set(job.callback_metrics), {event.name for event in trace.events()}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_profiler_names_the_slow_rank_and_its_cause(ranks, clock_file):
    verdict, (first, second), keys, events = ranks(2).run(profile, clock_file)[0]
    assert "rank 1 is the slowest" in verdict and "Data loading holds the run back" in verdict
    assert first["wait_ms"] > 50 and 101 > second["data_ms"] > 100
    assert first["sent_bytes"] == sum(math.ceil(one.nbytes / 16) * 16 for one in Validated().parameters())
    assert {"profile/compute_ms", "profile/sync_ms"} <= keys and "ddpx: pack bucket 0" in events


def test_the_profiler_counts_hooks_as_computing(clock_file):
    clock, model = Clock(clock_file), Validated()
    model.on_train_batch_end = lambda *_: clock.advance(0.05)

    def slow_rows(rows):
        clock.advance(0.01)
        return torch.tensor(rows)

    job = trainer("auto", callbacks=(profiler := StepProfiler()), max_epochs=1)
    with mock.patch("time.perf_counter", clock):
        job.fit(model, DataLoader(range(40), collate_fn=slow_rows))
    # A callback's hook runs before the module's, so each counts toward the next step, and the last toward none.
    assert profiler.means[0]["compute_ms"] == pytest.approx(50, abs=2)
    assert profiler.means[0]["data_ms"] == pytest.approx(10, abs=0.1)


def keep_the_optimizer(size, second, folder):
    model = Coded()
    optimizer = ADAM(model.parameters())
    model.configure_optimizers = lambda: optimizer
    trainer(SHARDED if size > 1 else "auto").fit(model, loader(size))
    if size > 1:
        with pytest.raises(RuntimeError, match="only one rank's share"):
            optimizer.step()
    (job := trainer(second if size > 1 else "auto")).fit(model, loader(size))
    job.save_checkpoint(path := folder / f"{size}.ckpt")
    state = torch.load(path)["optimizer_states"][0]

    model.on_train_start = lambda: optimizer.load_state_dict(state)  # a warm start
    (job := trainer(SHARDED if size > 1 else "auto")).fit(model, loader(size))
    job.save_checkpoint(path)
    return model.state_dict(), torch.load(path)["optimizer_states"][0]["state"]


@pytest.mark.parametrize("second", [{}, SHARDED])
def test_an_optimizer_may_be_kept_between_fits_and_loaded_by_hand(ranks, tmp_path, second):
    want = keep_the_optimizer(1, None, tmp_path)
    assert_same(ranks(2).run(keep_the_optimizer, 2, second, tmp_path), [want] * 2, 1e-9)


class Tied(Coded):
    def forward(self, rows):
        return super().forward(rows) + self.table.weight.mean()


def warnings_of(kind):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(max_steps=1).fit(kind({}), loader(2))
    return [str(one.message) for one in caught if "DistEmbedding" in str(one.message)]


def test_a_loss_that_uses_a_tables_weight_is_warned_of(ranks):
    assert ranks(2).run(warnings_of, Coded) == [[], []]
    assert all("only this rank's rows" in message for (message,) in ranks(2).run(warnings_of, Tied))
