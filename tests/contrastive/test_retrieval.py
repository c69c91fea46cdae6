import contextlib
from unittest import mock

import pytest
import torch

from lightning_ddpx import RetrievalMetrics
from tests.contrastive import settings
from tests.contrastive.test_losses import draw_groups, small_tiles
from tests.oracles import assert_same, randn, retrieval, share
from tests.ranks import rank


def views(grouped):
    a = randn(23, 4)
    return a, a + randn(23, 4, seed=1), draw_groups(23) if grouped else None


def score(counts, grouped):
    metric = RetrievalMetrics()
    a, b, groups = (share(one, counts, rank()) for one in views(grouped))
    for start in range(0, len(a), 4):
        metric.update(a[start : start + 4], b[start : start + 4], groups[start : start + 4] if grouped else None)
    with small_tiles():
        return metric.compute()


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("counts", [(23,), (12, 11), (0, 20, 3)])
def test_scores_are_those_of_the_whole_split(ranks, counts, grouped):
    results = ranks(len(counts)).run(score, counts, grouped)
    assert_same(results, [retrieval(*views(grouped))] * len(counts))


@pytest.mark.parametrize("row", [torch.zeros(37), randn(37).float(), torch.full((37,), torch.nan)])
def test_a_collapsed_encoder_comes_last(row):
    metric = RetrievalMetrics()
    metric.update(row.expand(700, -1), row.expand(700, -1))
    scores = metric.compute()
    assert scores["recall_at_10"] == 0 and scores["mrr"].item() == pytest.approx(1 / 700)
    assert row.isnan().any() or abs(scores["uniformity"]) < 1e-5


def scores_of_near_ties(device):
    """A collapsed encoder's scores, and those of one whose rows differ by less than TF32 can see."""
    results = []
    for seed, spread in enumerate([0, 0, 0, 0.02]):
        a, b = (randn(128, seed=seed) + spread * randn(64, 128, seed=side) for side in (10, 11))
        (metric := RetrievalMetrics()).update(a.float().to(device), b.float().to(device))
        with torch.autocast(device, torch.bfloat16):
            results.append({name: score.cpu() for name, score in metric.compute().items()})
    return results


def bfloat16_products():
    """Few processors take up the offer to round."""
    exact = torch.mm

    def rounded(*operands, **options):
        return exact(*(one.bfloat16().float() if one.dtype == torch.float32 else one for one in operands), **options)

    return mock.patch("torch.mm", rounded)


def check_scores_under(setting, device):
    want = scores_of_near_ties(device)
    with settings.rounding(setting), bfloat16_products() if device == "cpu" else contextlib.nullcontext():
        got = scores_of_near_ties(device)
    assert [scores["recall_at_10"] for scores in got[:3]] == [0, 0, 0]
    assert_same(got[:3], want[:3], 5e-6)
    assert_same(got[3], want[3], 1e-3)  # float32 itself may move a place or two


@pytest.mark.parametrize("setting", settings.named("medium", "newer, for the CPU"))
def test_scores_do_not_depend_on_the_precision_of_products(setting):
    check_scores_under(setting, "cpu")


def test_calling_it_scores_the_batch_and_reset_forgets():
    metric, (a, b, _) = RetrievalMetrics(), views(False)
    metric(a[:9], b[:9])
    assert_same(metric(a[9:], b[9:]), retrieval(a[9:], b[9:]))
    assert_same(metric.compute(), retrieval(a, b))
    metric.reset()
    metric.update(a[:5], b[:5])
    assert_same(metric.compute(), retrieval(a[:5], b[:5]))
