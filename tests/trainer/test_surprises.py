"""A rank does not wait for the votes of a step that it expects to be regular. Here the step then is not."""

import os
import random
import signal
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_ddpx import ClipLoss
from lightning_ddpx.contrastive import clip, pairs
from tests.gpu.devices import on_cpu
from tests.oracles import assert_same
from tests.package import LambdaCallback, SIGTERMException
from tests.ranks import rank
from tests.rotation import seeds
from tests.trainer.jobs import Regression, Stream, X, deal, override, own, sgd, train_alone, trainer

STEPS, RANKS = 8, 3
STYLES = ["automatic", "keeps zeros", "accumulates", "manual", "bare backward", "contrastive", "spoils its batch"]


class Job(Regression):
    """A batch is its rows and whether it gives a loss."""

    def __init__(self, style, seed=None):
        super().__init__(seed)
        self.style, self.clip = style, ClipLoss(learn_temperature=False) if style == "contrastive" else None
        self.automatic_optimization = style not in ("manual", "bare backward")

    def loss_of(self, rows):
        if self.clip is None:
            return self.losses(rows).mean()
        return self.clip(self.body(X.to(self.device)[rows]), self.body(X.to(self.device)[rows + 1]))

    def on_before_batch_transfer(self, batch, _):
        rows = batch["rows"].clone()
        if self.style == "spoils its batch":
            batch["rows"] += 1000
        return rows, batch["gives_loss"]

    def training_step(self, batch, index):
        rows, gives_loss = batch
        loss = self.loss_of(rows)
        if self.automatic_optimization:
            return loss if gives_loss else None
        loss = loss / 2  # two steps accumulate, so a gradient may be added to an earlier one
        self.manual_backward(loss) if self.style == "manual" else loss.backward()
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=self.style != "keeps zeros")


def draw(style, seed):
    """For each step and rank a batch or None. One rank has none in one step, and several give no loss before that."""
    dice, hands = random.Random(seed), deal([STEPS] * RANKS)
    steps = [[{"rows": hand[step].clone(), "gives_loss": True} for hand in hands] for step in range(STEPS)]
    if style not in ("manual", "bare backward"):
        for step in dice.sample(range(2, 6), 2):
            for batch in dice.sample(steps[step], dice.randint(1, 2)):
                batch["gives_loss"] = False
    steps[5 + seed % 2] = [batch | {"gives_loss": True} for batch in steps[5 + seed % 2]]
    steps[5 + seed % 2][dice.randrange(RANKS)] = None
    return steps


def fit_drawn(style, seed, options, accelerator="cpu"):
    model, batches = Job(style), [step[rank()] for step in draw(style, seed)]
    accumulate = 2 if style == "accumulates" else 1
    trainer(options, max_epochs=1, accumulate_grad_batches=accumulate, accelerator=accelerator).fit(
        model, Stream(batches)
    )
    return on_cpu(model.state_dict())


def fit_drawn_alone(style, seed):
    def loss(model, _, step):
        batches = [batch for batch in step if batch is not None]
        if style == "contrastive":  # the rows of a rank without a loss are still the others' negatives
            return model.loss_of(torch.cat([batch["rows"] for batch in batches]))
        return torch.stack([model.loss_of(batch["rows"]) for batch in batches if batch["gives_loss"]]).mean()

    model, accumulate = Job(style, seed=0), 2 if style in ("accumulates", "manual", "bare backward") else 1
    return train_alone(model, draw(style, seed), loss, 1, accumulate, optimizer=sgd(model.parameters()))


@pytest.mark.rotate
@pytest.mark.parametrize("seed", seeds(12, usual=2))
@pytest.mark.parametrize("style", STYLES)
def test_a_missing_batch_or_loss_gives_the_weights_of_one_process(ranks, options, style, seed):
    assert_same(ranks(RANKS).run(fit_drawn, style, seed, options), [fit_drawn_alone(style, seed)] * RANKS)


@pytest.mark.rotate
@pytest.mark.parametrize("seed", seeds(6, usual=1))
@pytest.mark.parametrize("style", STYLES)
def test_it_does_on_gpus_too(gpus, style, seed):
    assert_same(gpus(RANKS).run(fit_drawn, style, seed, {}, "cuda"), [fit_drawn_alone(style, seed)] * RANKS)


def see_batches(uneven):
    seen = []
    override(model := Regression(), on_train_batch_start=lambda rows, _: seen.append(rows.tolist()))
    batches = [None if (step, rank()) == (3, 0) else rows for step, rows in enumerate(deal((6, 6))[rank()])]
    trainer({"uneven": uneven}, max_epochs=1).fit(model, Stream(batches))
    return seen[3]


@pytest.mark.parametrize("uneven", ["auto", "pad"])
def test_a_rank_without_a_batch_borrows_that_steps(ranks, uneven):
    assert ranks(2).run(see_batches, uneven) == [[26, 27]] * 2


def run_out_of_memory(owner, name):
    real = getattr(owner := {"clip": clip, "pairs": pairs}[owner], name)

    def fail_once(*args):
        if (model.global_step, rank()) == (4, 1):
            raise torch.OutOfMemoryError("a tile")
        return real(*args)

    def step(rows, _):
        try:
            return model.loss_of(rows)
        except torch.OutOfMemoryError:
            return None

    override(model := Job("contrastive"), training_step=step, on_before_batch_transfer=lambda rows, _: rows)
    with mock.patch.object(owner, name, fail_once):
        trainer(max_epochs=1).fit(model, own(deal((7, 7))))
    return model.global_step, all(one.isfinite().all() for one in model.parameters())


@pytest.mark.parametrize("name", ["log_sum_exp", "softplus"])
def test_a_step_may_catch_an_error_of_a_loss_on_one_rank(ranks, name):
    assert ranks(2).run(run_out_of_memory, "clip", name) == [(7, True)] * 2


def test_an_error_before_a_loss_has_shared_its_rows_ends_the_job(ranks):
    for message in ranks(2).errors(run_out_of_memory, "pairs", "normalize"):
        assert "rank 1 raised OutOfMemoryError('a tile') before ClipLoss had shared its rows" in message


def lose_every_third_batch():
    batches = [None if step == 2 else rows for step, rows in enumerate(deal((5, 5))[rank()])]
    trainer(max_epochs=1).fit(model := Regression(), Stream(batches))
    return model.global_step


def test_a_step_without_any_batch_is_skipped_as_in_one_process(ranks):
    assert ranks(2).run(lose_every_third_batch) == [4, 4]


def gather_from_a_short_batch():
    def step(rows, index):
        dist.all_gather([torch.empty_like(rows) for _ in range(2)], rows)
        return model.losses(rows).mean()

    override(model := Regression(), training_step=step)
    batches = [rows[: 1 if rank() and step == 3 else 2] for step, rows in enumerate(deal((6, 6))[rank()])]
    trainer().fit(model, Stream(batches))


def test_a_call_of_torch_still_finds_out_that_the_step_is_uneven(ranks):
    for message in ranks(2).errors(gather_from_a_short_batch):
        assert "has shape (2,) on rank 0 but (1,) on rank 1" in message


def terminate_one_rank(hook):
    def send_signal(*_):
        if model.trainer.fit_loop.batch_idx == 2 and rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    override(model := Regression(), **{hook: send_signal})
    with pytest.raises(SIGTERMException):
        trainer().fit(model, own(deal((8, 8))))
    return model.global_step


@pytest.mark.parametrize(("hook", "steps"), [("on_before_backward", 3), ("on_train_batch_end", 4)])
def test_a_signal_to_one_rank_stops_all_before_the_first_step_that_none_has_begun(ranks, hook, steps):
    assert ranks(2).run(terminate_one_rank, hook) == [steps] * 2
    ranks(2).stop()


def change_buffers(change):
    seen = []

    def before_step(_, index):
        model.scale.fill_(10 * index + rank())
        if index == 4 and rank() == 1 and change == "shape":
            model.scale = torch.ones(2)
        if index == 4 and rank() == 1 and change == "mode":
            model.eval()
        if index == 4 and change == "all shapes":
            model.scale = torch.full((2,), 40.0 + rank())

    def step(rows, index):
        seen.append(model.scale[0].item())
        return model.losses(rows).mean()

    override(model := Regression(), on_train_batch_start=before_step, training_step=step)
    model.register_buffer("scale", torch.ones(1))
    trainer(max_epochs=1).fit(model, own(deal((8, 8))))
    return seen


def test_each_forward_has_the_buffers_that_rank_zero_has_at_that_moment(ranks):
    assert ranks(2).run(change_buffers, "all shapes") == [list(range(0, 80, 10))] * 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("shape", "rank 0 has scale of shape (1,) (torch.float64, cpu) where rank 1 has scale of shape (2,)"),
        ("mode", "rank 0 and rank 1 did not run the same"),
    ],
)
def test_a_rank_whose_buffers_fall_out_of_the_routine_is_named(ranks, change, words):
    assert all(words in message for message in ranks(2).errors(change_buffers, change))


def log_late(call, logs_twice):
    """Rank 0 alone reads between two hooks that log, as a progress bar does."""

    def between(trainer, *_):
        if rank() == 0:
            read.append(trainer.callback_metrics["early"].item())
        if call == "ours":
            trainer.strategy.barrier()
        elif call == "torch's":
            dist.barrier()

    def at_next_start(trainer, *_):
        if call == "torch's, after the step":
            dist.barrier()
        logged.append({name: value.item() for name, value in trainer.logged_metrics.items()})

    model, read, logged = Regression(), [], []
    override(
        model,
        on_before_optimizer_step=lambda _: model.log("early", model.global_step + 10.0 * rank(), sync_dist=True),
    )
    if logs_twice:
        override(model, on_train_batch_end=lambda _, __, step: model.log("late", step + 20.0 * rank(), sync_dist=True))
    callback = LambdaCallback(on_train_batch_end=between, on_train_batch_start=at_next_start)
    trainer(max_epochs=1, callbacks=callback).fit(model, own(deal((5, 5))))
    return read, logged[1:]


@pytest.mark.parametrize("logs_twice", [False, True])
@pytest.mark.parametrize("call", [None, "ours", "torch's", "torch's, after the step"])
def test_values_that_are_logged_after_backward_are_merged_before_any_rank_reads_them(ranks, call, logs_twice):
    logged = [{"early": step + 5} | ({"late": step + 10} if logs_twice else {}) for step in range(4)]
    assert ranks(2).run(log_late, call, logs_twice) == [([5, 6, 7, 8, 9], logged), ([], logged)]


def read_back(hook, steps):
    def log_and_read(*_):
        if model.global_step in steps:
            model.log("value", model.global_step + 10.0 * rank(), sync_dist=True)
            read.append(model.trainer.callback_metrics.get("value"))

    model, read = Job("contrastive"), []
    override(model, training_step=lambda rows, _: model.loss_of(rows), on_before_batch_transfer=lambda rows, _: rows)
    override(model, **{hook: log_and_read})
    with warnings.catch_warnings(record=True) as caught:
        trainer({"shard_optimizer": True}, max_epochs=1).fit(model, own(deal((10, 10))))
    return read, sum("before the latest of 'value'" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step"])
def test_a_synced_value_can_be_read_back_in_some_steps_or_else_that_is_said(ranks, hook):
    assert ranks(2).run(read_back, hook, (0, 4, 8)) == [([5, 9, 13], 0)] * 2
    assert ranks(2).run(read_back, hook, (4, 8)) == [([None, 13], 1)] * 2
