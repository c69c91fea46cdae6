"""Code that counts on even ranks, where padding is off, impossible or too late. test_against_ddp.py has the rest."""

import os
import pickle
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from tests.package import seed_everything
from tests.ranks import rank
from tests.trainer.jobs import Regression, deal, override, own, trainer
from tests.trainer.written_for_ddp import Recorded, raw_gather


def fit(idiom, data, uneven="auto"):
    loader = DataLoader(range(data), 2) if isinstance(data, int) else own(data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer({"uneven": uneven}, limit_val_batches=0).fit(model := Recorded(idiom), loader)
    return model.seen[-1][-1], sum("padded with repeated" in str(one.message) for one in caught)


@pytest.mark.parametrize("idiom", ["raw", "labels", "world_size", "batch_norm"])
def test_padding_is_ddps_and_is_said_once(ranks, idiom):
    assert ranks(2).run(fit, idiom, 7) == [([4, 6], 1), ([5, 0], 0)]


def test_a_plain_module_is_not_padded(ranks):
    assert ranks(2).run(fit, "plain", 7) == [([4, 6], 0), ([5], 0)]


RAGGED = [[torch.arange(2)], [torch.arange(3)]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("raw", 7, "exact"), "(2, 5) on rank 0 but (1, 5) on rank 1"),
        (("raw_with_grad", deal((2, 1))), "no batch for rank 1"),
        (("raw", RAGGED), "(2, 5) on rank 0 but (3, 5) on rank 1"),
        (("labels", 3), "no earlier step"),
        (("batch_norm", 7, "exact"), "more than 1 value"),
    ],
)
def test_what_cannot_be_padded_ends_in_an_error_that_names_the_setting(ranks, arguments, cause):
    assert all(cause in error and 'uneven="pad"' in error for error in ranks(2).errors(fit, *arguments))


def test_with_padding_a_dry_rank_repeats_a_batch(ranks):
    assert ranks(2).run(fit, "raw_with_grad", deal((2, 1)), "pad") == [([2, 3], 0)] * 2


def collect(is_raw, after_run, uneven="auto"):
    model, kept, found = Regression(), [], []

    def gather():
        rows = torch.cat(kept)
        stacked = raw_gather(rows).view(2, -1) if is_raw else model.all_gather(rows)
        found.extend(stacked.transpose(0, 1).flatten()[:7].tolist())

    override(model, validation_step=lambda rows, index: kept.append(rows))
    if not after_run:
        model.on_validation_epoch_end = gather
    trainer({"uneven": uneven}).validate(model, DataLoader(range(7), 2), verbose=False)
    if after_run:
        gather()
    return found


@pytest.mark.parametrize("after_run", [False, True])
def test_outputs_that_are_gathered_after_an_evaluation(ranks, after_run):
    assert ranks(2).run(collect, False, after_run) == [list(range(7))] * 2
    assert ranks(2).run(collect, True, after_run, "pad") == [list(range(7))] * 2
    assert all('uneven="pad"' in error for error in ranks(2).errors(collect, True, after_run))


def gather_in_evaluation():
    model, seen = Regression(), []

    def step(rows, index):
        stack, own_place = model.all_gather(rows).cpu(), slice(rank() * len(rows), (rank() + 1) * len(rows))
        assert stack[rank()].tolist() == stack.flatten()[own_place].tolist() == rows.tolist()
        assert type(stack.flatten()) is type(pickle.loads(pickle.dumps(stack))) is torch.Tensor
        seen.append(stack.transpose(0, 1).flatten().tolist())

    override(model, validation_step=step)
    trainer().validate(model, DataLoader(range(16), 3), verbose=False)
    return seen


def test_the_strategys_gather_suits_every_idiom_in_an_evaluation_that_is_not_padded(ranks):
    assert ranks(3).run(gather_in_evaluation) == [[list(range(9)), list(range(9, 16))]] * 3


class Contrasts(Recorded):
    def validation_step(self, rows, index):
        self.log("among", float(len(raw_gather(rows))), sync_dist=True, reduce_fx="min")
        super().validation_step(rows, index)


def validate_in_a_fit():
    (job := trainer()).fit(Contrasts("raw"), DataLoader(range(8), 2), DataLoader(range(15), 4))
    during = {name: value.item() for name, value in job.callback_metrics.items()}
    (after,) = job.validate(job.lightning_module, DataLoader(range(15), 4), verbose=False)
    return [(scores["among"], scores["count"]) for scores in (during, after)]


def test_a_loss_that_gathers_is_scored_among_nearly_the_whole_batch_and_each_row_once(ranks):
    assert ranks(2).run(validate_in_a_fit) == [[(6, 15)] * 2] * 2


def draw_masks():
    seed_everything(1, verbose=False)
    model, masks = Regression(seed=0), []
    model.on_train_batch_end = lambda *_: masks.append(torch.dropout(torch.ones(16), 0.5, True).tolist())
    override(model, training_step=lambda rows, index: model.losses(model.all_gather(rows)[rank()]).mean())
    try:
        trainer().fit(model, DataLoader(range(7), 2, shuffle=True))
    finally:
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            del os.environ[name]
    return masks


def test_ranks_that_are_seeded_alike_draw_the_same_masks_also_after_padding(ranks):
    first, second = ranks(2).run(draw_masks)
    assert first == second and first[0] != first[1]
