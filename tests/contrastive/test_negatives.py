"""Hard and shared negatives, the margin, and prefixes of the width."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_ddpx import ClipLoss, DistributedDataParallel, InfoNCELoss, MatryoshkaLoss
from tests.contrastive.test_losses import Learned, nested, nested_clip, small_tiles, value_and_gradients
from tests.oracles import assert_same, dense_loss, gradients, randn, share
from tests.ranks import rank


class WithQueue(nn.Module):
    """Its shared negatives are learned, so that their gradient is tested too."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.queue, self.loss = nn.Linear(5, 4), nn.Parameter(randn(6, 4, seed=9)), kind()

    def forward(self, a, b, negatives, formula=nn.Module.__call__):
        a, b, negatives = map(self.encoder, (a, b, negatives))
        return formula(self.loss, a, b, negatives=negatives, shared_negatives=self.queue)


def triplets():
    return randn(9, 5), randn(9, 5, seed=1), randn(9, 2, 5, seed=2)


def step_with_queue(kind, counts):
    with small_tiles(), contextlib.closing(DistributedDataParallel(WithQueue(kind))) as model:
        (loss := model(*(share(one, counts, rank()) for one in triplets()))).backward()
        return loss.detach(), gradients(model.module)


@pytest.mark.parametrize("counts", [(4, 5), (2, 0, 7)])
@pytest.mark.parametrize("kind", [ClipLoss, Learned, nested, nested_clip])
def test_shared_negatives_count_once(ranks, float64, kind, counts):
    model = WithQueue(kind)
    (loss := model(*triplets(), dense_loss)).backward()
    assert_same(
        ranks(len(counts)).run(step_with_queue, kind, counts), [(loss.detach(), gradients(model))] * len(counts)
    )


def pass_bad_queues():
    messages, rows, queue = [], torch.ones(4, 3), randn(5000, 3)
    InfoNCELoss()(rows, rows, shared_negatives=queue.roll(rank(), 0).float())
    for bad in (torch.cat([queue[1:], rows[:1]]), queue[:5], None, queue[:, :2]):
        with pytest.raises(ValueError, match="shared_negatives") as raised:
            InfoNCELoss()(rows, rows, shared_negatives=bad if rank() == 1 else queue)
        messages.append(str(raised.value))
    return messages


def test_shared_negatives_that_differ_raise_on_every_rank(ranks):
    for values, fewer, missing, narrow in ranks(2).run(pass_bad_queues):
        assert "rank 0 and rank 1 passed different" in values and "rank 1 passed 5." in fewer
        assert "rank 1 passed 0." in missing and "(5000, 2)" in narrow


def test_the_defaults_are_cosines_times_twenty(float64):
    a, b, negatives = randn(7, 4), randn(7, 4, seed=1), randn(7, 4, seed=2)
    logits = 20 * F.cosine_similarity(a[:, None], torch.cat([b, negatives]), dim=2)
    assert_same(InfoNCELoss()(a, b, negatives=negatives), F.cross_entropy(logits, torch.arange(7)))
    assert not list(InfoNCELoss().parameters())


@pytest.mark.parametrize(("margin", "kept"), [(None, 3), (0.3, 3), (0.1, 2), (0, 2), (-0.1, 1), (-1, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_margin_leaves_out_what_exceeds_it_and_keeps_a_copy_of_the_answer(margin, kept, dtype):
    cosines = torch.tensor([0.6, 0.0, 0.6, 0.8], dtype=torch.float64)
    want = (cosines[: kept + 1].mul(20).logsumexp(0) - 12).item()
    for seed in range(20):  # each turn rounds otherwise
        turn = torch.linalg.qr(randn(64, 2, seed=seed)).Q.T
        answers = (torch.stack([cosines, (1 - cosines**2).sqrt()], 1) @ turn).to(dtype)
        got = InfoNCELoss(margin=margin)(turn[:1].to(dtype), answers[:1], negatives=answers[1:])
        assert got.item() == pytest.approx(want, abs=1e-4)


def flops_of(loss, *views, **more):
    def count(_, left, right, **__):
        return 2 * math.prod(left) * right[1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: count}) as counter:
        if (value := loss(*views, **more)).requires_grad:
            value.backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("loss", [InfoNCELoss(), MatryoshkaLoss(InfoNCELoss(), [8, 4, 2])])
def test_one_direction_takes_three_products_however_many_prefixes_it_has(loss):
    a, b, queue = randn(10, 8).requires_grad_(), randn(10, 8, seed=1).requires_grad_(), randn(30, 8, seed=2)
    assert flops_of(loss, a, b) == 3 * 2 * 10 * 10 * 8
    assert flops_of(loss, a, b, shared_negatives=queue) == 2 * 10 * (3 * 10 + 2 * 30) * 8
    with torch.no_grad():
        assert flops_of(loss, a, b) == 2 * 10 * 10 * 8


@pytest.mark.parametrize("kind", [Learned, nested])
def test_the_gradient_follows_the_incoming_one_in_each_backward(float64, kind):
    loss, a, b = kind(), randn(6, 4).requires_grad_(), randn(6, 4, seed=1)
    value, (want,) = loss(a, b), torch.autograd.grad(dense_loss(loss, a, b), a)
    for factor in (-3, 65536):
        assert_same(torch.autograd.grad(factor * value, a, retain_graph=True)[0] / factor, want)


@pytest.mark.parametrize("kind", [Learned, nested])
def test_a_row_of_nan_reaches_the_loss_and_the_gradients(kind):
    a = randn(6, 4)
    a[2, 0] = math.nan
    value, (to_a, to_b, _) = value_and_gradients(loss := kind(), loss, a, randn(6, 4, seed=1))
    assert value.isnan() and to_a.isnan().any() and to_b.isnan().any()


class Doubled(InfoNCELoss):
    def forward(self, a, b):
        return 2 * super().forward(a, b)


def test_prefixes_work_with_a_loss_of_ones_own(float64):
    a, b = randn(6, 4), randn(6, 4, seed=1)
    assert_same(MatryoshkaLoss(Doubled(), [4, 2])(a, b), 2 * MatryoshkaLoss(InfoNCELoss(), [2, 4])(a, b))
    got = MatryoshkaLoss(nn.CosineEmbeddingLoss(), [4, 2], [1, 3])(a, input2=b, target=torch.ones(6))
    assert_same(got, sum(w * (1 - F.cosine_similarity(a[:, :n], b[:, :n])).mean() for n, w in ((4, 1), (2, 3))))


def pass_narrow_views(kind, narrow_ranks):
    rows = torch.ones(4, 2 if rank() in narrow_ranks else 3)
    with pytest.raises(ValueError, match=r"width 2|\(4, 2\)"):
        kind()(rows, rows)


@pytest.mark.parametrize("narrow_ranks", [[1], [0, 1]])
@pytest.mark.parametrize("kind", [nested, nested_clip])
def test_views_narrower_than_a_width_raise_on_every_rank(ranks, kind, narrow_ranks):
    ranks(2).run(pass_narrow_views, kind, narrow_ranks)


@pytest.mark.parametrize(
    "make",
    [
        lambda: InfoNCELoss(margin="0.1"),
        lambda: InfoNCELoss(margin=math.nan),
        lambda: MatryoshkaLoss(InfoNCELoss, [2]),
        *(lambda widths=widths: MatryoshkaLoss(ClipLoss(), widths) for widths in ([], 4, [0], [2.0], "64", [2, 2])),
        *(lambda weights=weights: MatryoshkaLoss(ClipLoss(), [2], weights) for weights in ([], 1, [-1], [1, 1])),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises((TypeError, ValueError), match=r"margin|loss must|widths|weights"):
        make()
