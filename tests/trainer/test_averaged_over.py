"""With `averaged_over`, an optimizer step's gradient is that of one process's mean over all things."""

import random

import pytest
import torch
from torch import nn

from lightning_ddpx import DistEmbedding, all_gather_with_grad
from tests.oracles import assert_same, randn
from tests.package import MixedPrecision
from tests.ranks import rank
from tests.rotation import seeds
from tests.trainer.jobs import Regression, X, deal, override, own, sgd, steps_of, trainer

TOKENS = (torch.arange(64) // 2 * 7 % 4).double() * (1 + torch.arange(64) % 2)  # some batches have none


def plain_table(weight):
    return nn.Embedding.from_pretrained(weight, freeze=False)


class PerToken(Regression):
    def __init__(self, table=plain_table, skips=(), gathers=False, seed=None):
        super().__init__(seed)
        self.table, self.skips, self.gathers = table(randn(64, 1)), skips, gathers

    def summed(self, rows, shift=0):
        return ((self.losses(rows) + self.table(rows)[:, 0].square() * (1 + shift)) * TOKENS[rows]).sum()

    def training_step(self, rows, index):
        shift = all_gather_with_grad(self.body(X[rows])).mean() if self.gathers else 0
        count = TOKENS[rows].sum()
        output = {"loss": self.summed(rows, shift) / count, "averaged_over": count if rank() else int(count)}
        return None if (index, rank()) in self.skips else output


def draw_job(seed):
    draw = random.Random(seed)
    counts = [5] + [draw.randint(0, 5) for _ in range(seed % 3)]
    skips = [(index, number) for index in range(5) for number in range(1, len(counts)) if draw.random() < 0.2]
    strategy = {"backend": draw.choice(["auto", "gloo"]), "shard_optimizer": draw.random() < 0.4}
    return counts, skips, strategy, draw.choice([1, 2, 3]), draw.choice([plain_table, DistEmbedding]), seed % 2


def fit(seed):
    counts, skips, strategy, accumulate, table, gathers = draw_job(seed)
    model = PerToken(table, skips, gathers)
    trainer(strategy, accumulate_grad_batches=accumulate, gradient_clip_val=2.0).fit(model, own(deal(counts)))
    return model.state_dict()


@pytest.mark.parametrize("seed", seeds(60, usual=12))
def test_any_counts_train_as_one_process(ranks, seed):
    counts, skips, _, accumulate, _, gathers = draw_job(seed)
    model, steps = PerToken(seed=0), list(enumerate(steps_of(deal(counts))))
    optimizer = sgd(model.parameters())
    for start in [*range(0, len(steps), accumulate)] * 2:
        total, count = 0, 0
        for index, batches in steps[start : start + accumulate]:
            shift = model.body(X[torch.cat(list(batches.values()))]).mean() if gathers else 0
            rows = torch.cat([rows for number, rows in batches.items() if (index, number) not in skips])
            total, count = total + model.summed(rows, shift), count + TOKENS[rows].sum()
        (total / max(count, 1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()
    assert_same(ranks(len(counts)).run(fit, seed), [model.state_dict()] * len(counts))


def gradient_with_a_scaler():
    model, seen = PerToken(), []
    model.on_before_optimizer_step = lambda _: seen.append(model.head.weight.grad.clone())
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    trainer(plugins=plugin, accumulate_grad_batches=3, max_epochs=1).fit(model, own(deal((3, 2))))
    return seen


def test_a_gradient_scaler_changes_nothing(ranks):
    model, rows = PerToken(seed=0), torch.cat([rows for hand in deal((3, 2)) for rows in hand])
    (model.summed(rows) / TOKENS[rows].sum()).backward()
    assert_same(ranks(2).run(gradient_with_a_scaler), [[model.head.weight.grad]] * 2)


def fit_giving(counts, is_manual=False):
    model = Regression()
    model.automatic_optimization = not is_manual
    override(model, training_step=lambda rows, index: {"loss": model.losses(rows).mean()} | counts[index][rank()])
    trainer(accumulate_grad_batches=1 if is_manual else 2).fit(model, own(deal((2, 2))))


ONE = {"averaged_over": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[{}, ONE]],), "on rank 1 but not on rank 0"),
        (([[ONE, ONE], [{}, {}]],), "only some of the batches"),
        (([[ONE, {"averaged_over": -1}]],), "rank 1 returned -1"),
        (([[ONE, {"averaged_over": torch.ones(2)}]],), "rank 1 returned a tensor of shape (2,)"),
        (([[ONE, ONE]], True), "needs automatic optimization"),
    ],
)
def test_counts_that_cannot_be_used_are_refused_on_every_rank(ranks, arguments, message):
    assert all(message in error for error in ranks(2).errors(fit_giving, *arguments))
