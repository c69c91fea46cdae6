"""A rank does not wait for the votes of a step that it expects to be regular. Here the step then is not."""

import os
import random
import signal

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_ddpx import ClipLoss
from tests.gpu.devices import on_cpu
from tests.oracles import assert_same
from tests.ranks import rank
from tests.rotation import seeds
from tests.trainer.jobs import Regression, Stream, X, deal, override, own, sgd, train_alone, trainer

STEPS, RANKS = 8, 3
STYLES = ["automatic", "keeps zeros", "accumulates", "manual", "bare backward", "contrastive"]


class Job(Regression):
    """A batch is its rows and whether it gives a loss. The step spoils it, so a filler must not get it again."""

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


def log_late(has_call):
    """Rank 0 alone reads between two hooks that log, as a progress bar does."""

    def between(trainer, *_):
        if rank() == 0:
            read.append(trainer.callback_metrics["early"].item())
        if has_call:
            trainer.strategy.barrier()

    def at_next_start(trainer, *_):
        logged.append({name: value.item() for name, value in trainer.logged_metrics.items()})

    model, read, logged = Regression(), [], []
    override(
        model,
        on_before_optimizer_step=lambda _: model.log("early", model.global_step + 10.0 * rank(), sync_dist=True),
        on_train_batch_end=lambda _, __, index: model.log("late", index + 20.0 * rank(), sync_dist=True),
    )
    callback = LambdaCallback(on_train_batch_end=between, on_train_batch_start=at_next_start)
    trainer(max_epochs=1, callbacks=callback).fit(model, own(deal((5, 5))))
    return read, logged[1:]


@pytest.mark.parametrize("has_call", [False, True])
def test_values_that_are_logged_after_backward_are_merged_before_any_rank_reads_them(ranks, has_call):
    logged = [{"early": step + 5, "late": step + 10} for step in range(4)]
    assert ranks(2).run(log_late, has_call) == [([5, 6, 7, 8, 9], logged), ([], logged)]
