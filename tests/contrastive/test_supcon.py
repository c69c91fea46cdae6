import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_ddpx import DistributedDataParallel, MatryoshkaLoss, NTXentLoss, SupConLoss
from tests.contrastive.test_losses import draw_groups, hard_case, small_tiles, value_and_gradients
from tests.oracles import assert_same, dense_loss, gradients, randn, share
from tests.ranks import rank


class Classes(nn.Module):
    def __init__(self, is_nested):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.loss = nn.Linear(5, 4), SupConLoss(learn_temperature=True)
        self.loss = MatryoshkaLoss(self.loss, [4, 2]) if is_nested else self.loss

    def forward(self, rows, labels, formula=nn.Module.__call__):
        return formula(self.loss, self.encoder(rows), labels)


def labelled(count):
    """The first row has no positive."""
    return randn(count, 5), draw_groups(count).index_fill(0, torch.tensor(0), 7)


def step_on_ranks(counts, is_nested, backend):
    with small_tiles(), contextlib.closing(DistributedDataParallel(Classes(is_nested), backend=backend)) as model:
        (loss := model(*(share(one, counts, rank()) for one in labelled(sum(counts))))).backward()
        return loss.detach(), gradients(model.module)


@pytest.mark.rotate
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("counts", [(6, 6), (0, 11), (4, 0, 9), (1, 9, 2), (0, 1, 0)])
def test_value_and_every_gradient_are_those_of_one_process(ranks, backend, float64, counts, is_nested):
    model = Classes(is_nested)
    (loss := model(*labelled(sum(counts)), dense_loss)).backward()
    results = ranks(len(counts)).run(step_on_ranks, counts, is_nested, backend)
    assert_same(results, [(loss.detach(), gradients(model))] * len(counts))


@given(
    count=st.integers(1, 14),
    tile=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    temperature=st.sampled_from([2.0, 0.1, 0.01, 0.001]),
    seed=st.integers(0, 99),
)
def test_any_tiling_gives_the_papers_formula(count, tile, temperature, seed):
    loss, rows, labels = SupConLoss(temperature, True).double(), randn(count, 3, seed=seed), draw_groups(count, seed)
    with small_tiles(tile):
        got = value_and_gradients(loss, loss, rows, labels=labels)
    assert_same(got, value_and_gradients(lambda rows: dense_loss(loss, rows, labels), loss, rows))


def test_two_views_with_a_label_of_their_own_give_simclrs_loss(float64):
    a, b = randn(9, 4), randn(9, 4, seed=1)
    assert_same(SupConLoss()(torch.stack([a, b], 1), torch.arange(9)), NTXentLoss(0.1, False)(a, b))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["random", "trained", "opposite", "collapsed"])
def test_low_precision_is_close_to_float64(name, dtype):
    loss, rows, labels = SupConLoss(0.01, True), torch.cat(hard_case(name)[:2]).to(dtype), torch.arange(80) % 20
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        value, got = value_and_gradients(loss, loss, rows, labels=labels)
    exact, want = value_and_gradients(lambda rows: dense_loss(loss, rows, labels), loss, rows.double())
    assert value.item() == pytest.approx(exact.item(), rel=1e-4)
    for found, expected in zip(got, want, strict=True):
        assert (found - expected).abs().max() <= max(torch.finfo(dtype).eps, 2e-4) * expected.abs().max() + 1e-4


def pass_bad_arguments():
    rows, labels = torch.ones(4, 3), torch.arange(4)
    for bad, words in [
        ((rows, labels / 2), "labels of type torch.float"),
        ((rows, None), "labels of type NoneType"),
        ((rows, labels[:3]), r"labels of shape \(3,\)"),
        ((rows[0], labels), r"rows of shape \(3,\)"),
        ((labels, labels), "rows of type torch.int64"),
        ((rows[:, :2], labels), r"has \(4, 2\)"),
    ]:
        with pytest.raises(ValueError, match=f"SupConLoss: .*rank 1 .*{words}"):
            SupConLoss()(*(bad if rank() == 1 else (rows, labels)))


def test_bad_arguments_raise_on_every_rank(ranks):
    ranks(3).run(pass_bad_arguments)
