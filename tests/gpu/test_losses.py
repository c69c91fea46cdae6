"""The losses and metrics on a GPU, whose kernels, products and settings are not the CPU's."""

import contextlib
import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ddpx import ClipLoss, MatryoshkaLoss, NTXentLoss, RetrievalMetrics, SigLipLoss, SupConLoss
from lightning_ddpx.contrastive.kernels import log_sum_exp
from lightning_ddpx.contrastive.precision import Precision
from tests.contrastive import settings, test_corpus
from tests.contrastive.beside_dense import CASES, batch_of, bytes_a_logit, dense, errors, gpu_tiles, ours, step
from tests.contrastive.test_losses import LOSSES, VARIANTS, Learned, draw_groups
from tests.contrastive.test_retrieval import check_scores_under, views
from tests.oracles import assert_same, dense_loss, randn, retrieval, share
from tests.ranks import rank

TF32 = settings.named("high", "allow_tf32", "newer, for products", "newer, for all")


def cuda(batch):
    return {name: one.cuda() for name, one in batch.items()}


def on_cpu(value, to_views, to_own):
    return value.cpu(), [one.cpu() for one in to_views], [one.cpu() for one in to_own]


@contextlib.contextmanager
def no_host_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def compare_tilings(kind):
    cases = itertools.product([(1, 1), (2, 3), (3, 5), (16, 16)], [None, "several", "one"])
    for seed, (tile, grouping) in enumerate(cases):
        count, temperature = [4, 1, 7, 5, 9][seed % 5], [2.0, 0.07, 0.01, 0.001][seed % 4]
        batch = {"a": randn(count, 3, seed=seed), "b": randn(count, 3, seed=seed + 100)}
        if grouping:
            batch["groups"] = draw_groups(count, seed) * (grouping == "several")
        factor = [1.0, -3.0, 0.0][seed // 2 % 3]
        with gpu_tiles(tile):
            got = step(ours, kind(temperature).cuda(), cuda(batch), torch.bfloat16, factor)
        assert_same(on_cpu(*got), on_cpu(*step(dense_loss, kind(temperature), batch, None, factor)))


@pytest.mark.parametrize("kind", LOSSES + VARIANTS)
def test_float64_gives_the_dense_formula_with_any_tiling_and_under_autocast(gpus, kind):
    gpus(1).run(compare_tilings, kind)


def nested_wide():
    return MatryoshkaLoss(Learned(), [16, 8], [0.5, 0.25])


def step_on_ranks(kind, counts, extras, dtype):
    batch = batch_of(kind, "random", extras, sum(counts), 16)
    mine = cuda({name: share(one, counts, rank()) for name, one in batch.items()})
    mine |= {name: one.to(dtype) for name, one in mine.items() if one.is_floating_point()}
    loss = kind().to("cuda", dtype)
    with gpu_tiles((5, 7)):
        step(ours, loss, mine, torch.float16)  # NCCL connects
        with no_host_wait():
            results = step(ours, loss, mine, torch.float16)
    return on_cpu(*results)


@pytest.mark.rotate
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 3e-3)])
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("counts", [(13, 27), (0, 40)])
@pytest.mark.parametrize("kind", [*LOSSES, nested_wide])
def test_ranks_share_the_batch_and_the_host_never_waits(gpus, float64, kind, counts, extras, dtype, tolerance):
    batch = batch_of(kind, "random", extras, sum(counts), 16)
    batch |= {name: one.double() for name, one in batch.items() if one.is_floating_point()}
    value, to_views, to_own = step(dense_loss, kind(), batch)
    for number, got in enumerate(gpus(2).run(step_on_ranks, kind, counts, extras, dtype)):
        want = value, [2 * share(one, counts, number) for one in to_views], list(to_own)  # the wrapper would halve
        torch.testing.assert_close(got, want, atol=tolerance, rtol=0, check_dtype=False)


def compare_errors(kind, case, temperature, extras):
    def largest(formula, *precision):  # of several batches, since roundings can cancel in a single number
        batches = [batch_of(kind, case, extras, seed=seed) for seed in range(4)]
        return torch.stack([errors(formula, kind, temperature, batch, *precision) for batch in batches]).amax(0).T

    theirs, sizes = largest(dense, torch.bfloat16)
    for precision in [(torch.bfloat16, 1.0), (torch.float16, 65536.0)]:
        found, _ = largest(ours, *precision)
        # The dense form is exact where a sigmoid is 0 or 1, and the oracle cannot see a loss below 1e-16.
        assert (found <= theirs + 1e-6 * sizes + 1e-15).all(), (precision, found, theirs)
    found, _ = largest(ours)
    assert (found <= 1e-4 * sizes + 2e-6 / temperature).all(), (found, sizes)


@pytest.mark.rotate
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("temperature", [0.01, 0.07, 1.0])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", LOSSES)
def test_autocast_is_as_close_to_float64_as_the_dense_loss_in_bfloat16(gpus, kind, case, temperature, extras):
    gpus(1).run(compare_errors, kind, case, temperature, extras)


def coldest_errors(kind):
    return errors(ours, kind, 2e-5, batch_of(kind, "random", True), torch.bfloat16)


@pytest.mark.parametrize("kind", LOSSES)
def test_autocast_reaches_a_temperature_of_2e_minus_5(gpus, kind):
    found, sizes = gpus(1).run(coldest_errors, kind)[0].T
    assert (found < 0.2 * sizes).all()  # a rounding can change which negative is the hardest


def tiny_sigmoids(loss_scale):
    """Only the negatives have a gradient, and each is below the least number of float16."""
    a = randn(40, 64)
    loss, batch = SigLipLoss(0.01, bias=-70.0), {"a": a, "b": a}
    _, (want, _), _ = step(dense_loss, loss, batch)
    _, (got, _), _ = step(ours, loss.cuda(), cuda({"a": a.float(), "b": a.float()}), torch.float16, loss_scale)
    return ((got.cpu() / loss_scale - want).norm() / want.norm()).item(), want.norm().item()


@pytest.mark.parametrize("loss_scale", [1.0, 2.0**24])
def test_tiny_gradients_survive_float16(gpus, loss_scale):
    [(error, size)] = gpus(1).run(tiny_sigmoids, loss_scale)
    assert error < 0.02 and size < 1e-9


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket.__name__ in ("mm", "addmm_"):
            self.dtypes.add((args[1].dtype, result.dtype))
        return result


def products_of(kind, autocast, accumulates_in_half=False):
    torch.backends.cuda.matmul.allow_fp16_accumulation = accumulates_in_half
    try:
        with gpu_tiles((8, 8)), Products() as products:
            step(ours, kind().cuda(), cuda(batch_of(kind, "random", True, 12)), autocast)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    return products.dtypes


@pytest.mark.parametrize("kind", LOSSES)
def test_only_autocast_gives_products_of_half_precision(gpus, kind):
    half, full = [{(torch.float16, torch.float32)}], [{(torch.float32, torch.float32)}]
    assert gpus(1).run(products_of, kind, torch.bfloat16) == gpus(1).run(products_of, kind, torch.float16) == half
    assert gpus(1).run(products_of, kind, None) == gpus(1).run(products_of, kind, torch.float16, True) == full


def count_bytes(kind, autocast, grouped):
    return [bytes_a_logit(formula, kind, autocast, grouped) for formula in (ours, dense)]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("kind", [ClipLoss, NTXentLoss, SigLipLoss])
def test_no_more_bytes_are_moved_than_by_the_dense_loss(gpus, kind, autocast, grouped):
    [((moved, _), (theirs, looked_up))] = gpus(1).run(count_bytes, kind, autocast, grouped)
    assert 0.3 * theirs < moved <= theirs + (looked_up if grouped else 0)


def collapsed_losses(kind, setting):
    values = []
    with settings.rounding(setting) if setting else torch.autocast("cuda"):
        for seed in range(4):
            rows = randn(8, seed=seed, dtype=torch.float32).expand(20, -1).cuda()
            values.append(kind(0.01).cuda()(rows, rows).item())
    return values


@pytest.mark.parametrize("setting", [None, *TF32])
@pytest.mark.parametrize(("kind", "choices"), [(ClipLoss, 20), (NTXentLoss, 39), (Learned, 20)])
def test_rounding_gives_a_collapsed_encoder_no_lead(gpus, kind, choices, setting):
    assert gpus(1).run(collapsed_losses, kind, setting) == [pytest.approx([math.log(choices)] * 4, abs=2e-4)]


def errors_under_tf32(kind):
    measure = kind, 0.01, batch_of(kind, "collapsed", True)
    with settings.rounding("high"):
        return errors(ours, *measure)[:, 0], errors(dense, *measure, torch.bfloat16)[:, 0]


@pytest.mark.parametrize("kind", LOSSES)
def test_tf32_is_as_close_to_float64_as_the_dense_loss_in_bfloat16(gpus, kind):
    [(found, theirs)] = gpus(1).run(errors_under_tf32, kind)
    assert (found <= theirs).all()


@pytest.mark.parametrize("setting", TF32)
def test_scores_do_not_depend_on_tf32(gpus, setting):
    gpus(1).run(check_scores_under, setting, "cuda")


def score(counts, grouped):
    mine = [one if one is None else share(one, counts, rank()).cuda() for one in views(grouped)]
    (metric := RetrievalMetrics().cuda()).update(*mine)
    with gpu_tiles((4, 6)):
        return {name: value.cpu() for name, value in metric.compute().items()}


@pytest.mark.parametrize("grouped", [False, True])
def test_scores_are_those_of_the_whole_split(gpus, grouped):
    assert_same(gpus(2).run(score, (9, 14), grouped), [retrieval(*views(grouped))] * 2)


def supervised_step(counts, dtype):
    rows, labels = (share(one, counts, rank()).cuda() for one in (randn(40, 16).to(dtype), torch.arange(40) % 23))
    loss, batch = SupConLoss(learn_temperature=True).to("cuda", dtype), {"rows": rows, "labels": labels}
    with gpu_tiles((5, 7)):
        step(ours, loss, batch, torch.float16)  # NCCL connects
        with no_host_wait():
            results = step(ours, loss, batch, torch.float16)
    return on_cpu(*results)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 3e-3)])
@pytest.mark.parametrize("counts", [(13, 27), (0, 40)])
def test_the_supervised_loss_spans_the_ranks_and_the_host_never_waits(gpus, float64, counts, dtype, tolerance):
    batch = {"a": randn(40, 16), "b": torch.arange(40) % 23}
    value, (to_rows,), to_own = step(dense_loss, SupConLoss(learn_temperature=True), batch)
    for number, got in enumerate(gpus(2).run(supervised_step, counts, dtype)):
        want = value, [2 * share(to_rows, counts, number)], list(to_own)
        torch.testing.assert_close(got, want, atol=tolerance, rtol=0, check_dtype=False)


def pass_queues():
    loss, rows, queue = Learned().cuda(), randn(4, 3, seed=rank()).cuda(), randn(6, 3, seed=5).cuda()
    for _ in range(2):
        loss(rows, rows, shared_negatives=queue)
    queue[0] += rank()
    with no_host_wait():
        loss(rows, rows, shared_negatives=queue)
    with pytest.raises(ValueError, match="different shared_negatives"):
        loss(rows, rows, shared_negatives=queue)


def test_shared_negatives_are_compared_now_and_then(gpus):
    gpus(2).run(pass_queues)


def score_corpus():
    with gpu_tiles((4, 6)), settings.rounding("high"), torch.autocast("cuda"):
        return {name: value.cpu() for name, value in test_corpus.score((2, 9), (30, 7), "cuda").items()}


def test_a_corpus_is_scored_as_on_the_cpu(gpus):
    assert_same(gpus(2).run(score_corpus), [test_corpus.expected()] * 2)


def spoil(kind, how):
    batch = cuda(batch_of(kind, "random", False, 12))
    batch["a"][3, 0] = math.nan if how == "row" else 1
    _, to_views, _ = step(ours, kind().cuda(), batch, torch.float16, math.inf if how == "scale" else 1.0)
    return [one.isfinite().all().item() for one in to_views]


@pytest.mark.parametrize("how", ["row", "scale"])
@pytest.mark.parametrize("kind", LOSSES)
def test_an_overflow_reaches_the_gradients_where_a_scaler_looks(gpus, kind, how):
    assert gpus(1).run(spoil, kind, how) == [[False, False]]


def subtract_sums():
    rows = randn(5, 3).cuda().requires_grad_()
    by_row, by_column = log_sum_exp(rows, randn(4, 3).cuda(), None, 20.0, Precision.FULL)
    return torch.autograd.grad(by_row.sum() - by_column.sum(), rows)[0].cpu()


def test_gradients_of_both_signs_give_nan_and_no_wrong_number(gpus):
    assert gpus(1).run(subtract_sums)[0].isnan().all()
