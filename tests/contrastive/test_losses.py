import contextlib
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_ddpx import ClipLoss, DistributedDataParallel, InfoNCELoss, MatryoshkaLoss, NTXentLoss, SigLipLoss
from lightning_ddpx.contrastive import tiles
from tests.oracles import assert_same, dense_loss, gradients, randn, share
from tests.ranks import rank


class Learned(InfoNCELoss):
    def __init__(self, temperature=0.05, learn_temperature=True):
        super().__init__(temperature, learn_temperature)


def with_margin(temperature=0.05):
    return InfoNCELoss(temperature, learn_temperature=True, margin=0.1)


def nested(temperature=0.05):
    return MatryoshkaLoss(with_margin(temperature), [2, 3], [0.5, 2])


def nested_clip(temperature=0.07):
    return MatryoshkaLoss(ClipLoss(temperature), [3, 2], [2, 0.5])


LOSSES = [ClipLoss, NTXentLoss, SigLipLoss, Learned]
VARIANTS = [with_margin, nested, nested_clip]
LABELS = torch.tensor([-(2**63), 2**63 - 1, 2**53, 2**53 + 1, 0, -1])


def small_tiles(shape=(3, 2)):
    return mock.patch.object(tiles, "CPU_TILE", shape)


def draw_groups(count, seed=0):
    return LABELS[torch.randint(len(LABELS), (count,), generator=torch.Generator().manual_seed(seed))]


def value_and_gradients(formula, loss, *views, **more):
    views = [view.clone().requires_grad_() for view in views]
    value = formula(*views, **more)
    return value.detach(), torch.autograd.grad(value, [*views, *loss.parameters()])


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.loss = nn.Linear(5, 4), kind()

    def forward(self, a, b, groups, negatives, dense=False):
        more = {} if negatives is None else {"negatives": self.encoder(negatives)}
        views = self.encoder(a), self.encoder(b), groups
        return dense_loss(self.loss, *views, **more) if dense else self.loss(*views, **more)


def batch_of(kind, count, extras):
    negatives = randn(count, 5, seed=2) if extras and kind not in (NTXentLoss, SigLipLoss) else None
    return randn(count, 5), randn(count, 5, seed=1), draw_groups(count) if extras else None, negatives


def step_on_ranks(kind, counts, extras, options):
    a, b, groups, negatives = batch_of(kind, sum(counts), extras)
    mine = [share(one, counts, rank()) for one in (a, b, groups)] + [share(negatives, counts[::-1], rank())]
    with (
        small_tiles(),
        contextlib.closing(DistributedDataParallel(Model(kind), bucket_size_mb=1e-5, **options)) as model,
    ):
        for _ in range(2):
            model.zero_grad()
            (loss := model(*mine)).backward()
        return loss.detach(), gradients(model.module)


@pytest.mark.rotate
@pytest.mark.parametrize("mode", ["overlapped", "synchronous"])
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("counts", [(5, 5), (0, 7), (4, 0, 9), (1, 6, 2), (0, 1, 0)])
@pytest.mark.parametrize("kind", LOSSES + VARIANTS)
def test_value_and_every_gradient_are_those_of_one_process(ranks, backend, float64, kind, counts, extras, mode):
    model = Model(kind)
    (loss := model(*batch_of(kind, sum(counts), extras), dense=True)).backward()
    results = ranks(len(counts)).run(step_on_ranks, kind, counts, extras, {"backend": backend, "grad_sync": mode})
    assert_same(results, [(loss.detach(), gradients(model))] * len(counts))


def step_outside_a_wrapper(kind):
    loss = kind()
    loss(*(share(randn(7, 4, seed=seed), (2, 5), rank()) for seed in range(2))).backward()
    return gradients(loss)


@pytest.mark.parametrize("kind", LOSSES)
def test_the_temperature_needs_no_wrapper(ranks, float64, kind):
    dense_loss(loss := kind(), randn(7, 4), randn(7, 4, seed=1)).backward()
    assert_same(ranks(2).run(step_outside_a_wrapper, kind), [gradients(loss)] * 2)


@settings(max_examples=200)
@given(
    kind=st.sampled_from(LOSSES + VARIANTS),
    count=st.integers(1, 14),
    tile=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    temperature=st.sampled_from([2.0, 0.07, 0.01, 0.001]),
    grouped=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_tiling_gives_the_dense_formula(kind, count, tile, temperature, grouped, seed):
    loss, groups = kind(temperature).double(), draw_groups(count, seed) if grouped else None
    views = randn(count, 3, seed=seed), randn(count, 3, seed=seed + 100)
    with small_tiles(tile):
        got = value_and_gradients(loss, loss, *views, groups=groups)
    assert_same(got, value_and_gradients(lambda *views: dense_loss(loss, *views, groups), loss, *views))


def hard_case(name):
    a, b, groups = randn(40, 8), randn(40, 8, seed=1), None
    if name == "trained":
        b = a + 0.2 * b
    elif name == "opposite":  # every entry is near -100, so one shift for all would underflow
        a, b = 1 + 0.05 * a, -1 + 0.05 * b
    elif name == "collapsed":
        a, b = 1 + 0.05 * a, 1 + 0.05 * b
    elif name == "one row":
        a, b = a[:1], b[:1]
    elif name == "one group":
        groups = torch.zeros(40, dtype=torch.long)
    return a, b, groups


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["random", "trained", "opposite", "collapsed", "one row", "one group"])
@pytest.mark.parametrize("kind", [*LOSSES, nested])
def test_low_precision_at_the_lowest_temperature_is_close_to_float64(kind, name, dtype):
    *views, groups = hard_case(name)
    loss, views = kind(0.01), [view.to(dtype) for view in views]
    with small_tiles((16, 16)), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        value, got = value_and_gradients(loss, loss, *views, groups=groups)
    exact, want = value_and_gradients(
        lambda *views: dense_loss(loss, *views, groups), loss, *(v.double() for v in views)
    )
    assert value.item() == pytest.approx(exact.item(), rel=1e-4, abs=1e-6)
    for found, expected in zip(got, want, strict=True):
        room = max(torch.finfo(dtype).eps, 2e-4) * expected.abs().max() + 1e-4  # logits of 100 round by 1e-5
        assert (found.double() - expected).abs().max() <= room


@pytest.mark.parametrize("kind", [*LOSSES, nested])
def test_a_zero_embedding_has_a_modest_gradient(kind):
    loss, a, b = kind(0.01), randn(6, 4).half(), randn(6, 4, seed=1).half()
    a[2] = 0
    value, got = value_and_gradients(loss, loss, a, b)
    assert value.item() == pytest.approx(dense_loss(loss, a.double(), b.double()).item(), rel=1e-5)
    assert all(gradient.abs().max() < 1e3 for gradient in got)


@pytest.mark.parametrize("kind", LOSSES)
def test_the_temperature_is_bounded_but_can_come_back(float64, kind):
    loss, a = kind(), randn(6, 4)
    loss.logit_scale.data.fill_(9)
    value, (*_, to_scale) = value_and_gradients(loss, nn.ParameterList([loss.logit_scale]), a, -a)
    assert value == kind(0.01)(a, -a) and to_scale > 0
    b = a + 1e-3 * randn(6, 4, seed=1)
    rows = torch.cat([a[:1] + 0.1 * b[1:2], a[:1]])  # a sharper loss would be lower still
    if kind is not SigLipLoss:
        assert value_and_gradients(loss, loss, rows, rows)[1][2] == 0
    fixed = kind(0.001, learn_temperature=False)
    assert fixed.logit_scale.item() == pytest.approx(math.log(1000)) and not fixed.logit_scale.requires_grad


def pass_bad_views(kind):
    messages, rows, ids = [], torch.ones(4, 3), torch.arange(4)
    for bad in [
        (rows, rows[:3], ids),
        (rows[:, :2], rows[:, :2], ids),
        (rows, rows, ids[:2]),
        (rows, rows),
        (rows, rows, ids / 2),
    ]:
        with pytest.raises(ValueError, match=kind.__name__) as raised:
            kind()(*(bad if rank() == 1 else (rows, rows, ids)))
        messages.append(str(raised.value))
    return messages


@pytest.mark.parametrize("kind", LOSSES)
def test_bad_views_raise_on_every_rank(ranks, kind):
    for length, width, groups, missing, fractions in ranks(3).run(pass_bad_views, kind):
        assert "rank 1 passed views of shape (4, 3) and (3, 3)" in length
        assert "(4, 3) but rank 1 has (4, 2)" in width
        assert "groups of shape (2,)" in groups and "rank 1 did not" in missing and "integers" in fractions


@pytest.mark.parametrize("temperature", [0, -1, math.nan, "0.1", None])
def test_a_bad_temperature_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature"):
        ClipLoss(temperature)


@pytest.mark.parametrize("kind", LOSSES)
def test_no_allocation_is_as_large_as_the_matrix(kind):
    a = torch.randn(2000, 4, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        kind()(a, a.flip(1), torch.arange(2000) // 2).backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 2000 * 2000 / 2
