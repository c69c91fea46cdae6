from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from lightning_ddpx import GatherLayer, GatherMixin, all_gather_with_grad, all_reduce_with_grad, local_rows
from lightning_ddpx.comm.groups import connect
from tests.oracles import assert_same, randn, share
from tests.ranks import rank
from tests.trainer.jobs import Regression, X, deal, own, steps_of, train_alone, trainer

SPLITS = [(3, 3), (0, 4), (2, 0, 5), (1, 4, 2), (0, 0)]


def loss_of_rank(number, rows, total):
    return (rows * randn(*rows.shape, seed=number + 1)).sin().sum() + (total * (number + 1)).square().sum()


def gather_and_differentiate(backend, counts):
    connect(backend=backend)
    mine = share(randn(sum(counts), 3), counts, rank()).clone().requires_grad_()
    rows = GatherLayer.apply(mine)
    (first,) = torch.autograd.grad(
        loss_of_rank(rank(), rows, all_reduce_with_grad(mine.sum(0))), mine, create_graph=True
    )
    (second,) = torch.autograd.grad(first.square().sum(), mine)
    return rows.detach(), local_rows(mine), first.detach(), second


@pytest.mark.parametrize("counts", SPLITS)
def test_rows_and_two_orders_of_gradient_are_those_of_one_process(ranks, backend, counts):
    whole = randn(sum(counts), 3).requires_grad_()
    total = sum(loss_of_rank(number, whole, whole.sum(0)) for number in range(len(counts)))
    (first,) = torch.autograd.grad(total, whole, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), whole)
    for number, (rows, mine, *got) in enumerate(ranks(len(counts)).run(gather_and_differentiate, backend, counts)):
        assert torch.equal(rows, whole)
        assert torch.equal(rows[mine], share(whole, counts, number))
        assert_same(got, [share(first, counts, number), share(second, counts, number)], 1e-9)


def odd_tensors(number):
    base = torch.arange(48).reshape(4, 12) + 100 * number
    dtypes = [torch.int16, torch.uint8, torch.bool, torch.bfloat16, torch.float16, torch.complex64]
    large = randn(400_001, 2, seed=number)  # several rounds of the staging area
    return [base[:, ::2], base.T, base[:, 3], base[:1].expand(3, 12), base[:, :0], large, *map(base.to, dtypes)]


def gather_odd_tensors(backend):
    connect(backend=backend)
    with torch.inference_mode():
        tensors = odd_tensors(rank())
        results = [(all_gather_with_grad(one[rank() :]), all_reduce_with_grad(one)) for one in tensors]
        assert all(map(torch.equal, tensors, odd_tensors(rank())))
    return results, all_gather_with_grad(torch.tensor(rank()))


def test_strided_integer_and_large_tensors_under_inference_mode(ranks, backend):
    kinds = list(zip(*map(odd_tensors, range(3)), strict=True))
    for results, scalars in ranks(3).run(gather_odd_tensors, backend):
        assert scalars.tolist() == [0, 1, 2]
        for (gathered, total), parts in zip(results, kinds, strict=True):
            assert torch.equal(gathered, torch.cat([part[number:] for number, part in enumerate(parts)]))
            torch.testing.assert_close(total, sum(parts))


def gather_a_placeholder(gather):
    weight = torch.ones(2, 3, requires_grad=True)
    assert not gather(torch.ones(rank(), 3)).requires_grad
    with torch.no_grad():
        assert not gather(weight).requires_grad
    gather(weight if rank() else torch.empty(0, 3)).sum().backward()
    return weight.grad


@pytest.mark.parametrize("gather", [all_gather_with_grad, GatherLayer.apply], ids=["function", "layer"])
def test_an_empty_rank_need_not_require_a_gradient(ranks, gather):
    assert_same(ranks(2).run(gather_a_placeholder, gather), [None, torch.full((2, 3), 2.0, dtype=torch.float64)])


def gather_badly(backend):
    connect(backend=backend)
    messages = []
    for call, good, bad in [
        (all_gather_with_grad, torch.zeros(8, 64), torch.zeros(8, 32)),
        (GatherLayer.apply, torch.zeros(8, 64), [1, 2]),
        (all_gather_with_grad, torch.zeros(8, 64), torch.zeros(7, 64, dtype=torch.float32)),
        (all_gather_with_grad, torch.zeros(8, 64), [1, 2]),
        (all_reduce_with_grad, torch.zeros(8, 64), torch.zeros(7, 64)),
        (GatherMixin().all_gather_with_grad, {"x": torch.zeros(1)}, {"y": torch.zeros(1)}),
    ]:
        with pytest.raises((ValueError, TypeError)) as raised:
            call(bad if rank() == 1 else good)
        messages.append(str(raised.value))
    return messages, all_gather_with_grad(torch.tensor([rank()])).tolist()


def test_bad_input_raises_on_every_rank_and_the_next_call_works(ranks, backend):
    for (shape, layer, dtype, kind, rows, keys), after in ranks(3).run(gather_badly, backend):
        assert "rank 0 has shape (8, 64) but rank 1 has (8, 32)" in shape
        assert all(part in dtype for part in ("float64", "float32", "(8, 64)", "(7, 64)"))
        assert "rank 1 passed a list" in kind and layer == kind
        assert "(8, 64) but rank 1 has (7, 64)" in rows
        assert "'x'" in keys and "'y'" in keys
        assert after == [0, 1, 2]


def gather_a_dict():
    items = [("x", torch.tensor([rank()])), ("y", (torch.tensor([10 + rank()]), [None, torch.tensor([20 + rank()])]))]
    return GatherMixin().all_gather_with_grad(dict(items[::-1] if rank() else items))


def test_the_mixin_matches_dicts_by_key(ranks):
    want = {"x": torch.tensor([0, 1]), "y": (torch.tensor([10, 11]), [None, torch.tensor([20, 21])])}
    assert_same(ranks(2).run(gather_a_dict), [want, want])


class Reversing(GatherLayer):
    """Has an argument of its own, and turns the gradient round."""

    @staticmethod
    def forward(ctx, tensor, scale):
        ctx.scale = scale
        return GatherLayer.forward(ctx, tensor * scale)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * GatherLayer.backward(ctx, gradient), None


def gather_reversing(counts):
    mine = share(randn(sum(counts), 3), counts, rank()).clone().requires_grad_(counts[rank()] > 0)
    rows = Reversing.apply(mine, 3)
    loss_of_rank(rank(), rows, torch.zeros(1)).backward()
    return rows.detach(), mine.grad


@pytest.mark.parametrize("counts", [(4,), (2, 0, 5)])
def test_a_subclass_of_the_layer_has_its_own_forward_and_backward(ranks, counts):
    whole = randn(sum(counts), 3).requires_grad_()
    sum(loss_of_rank(number, 3 * whole, torch.zeros(1)) for number in range(len(counts))).backward()
    want = [(3 * whole.detach(), -part if len(part) else None) for part in whole.grad.split(counts)]
    assert_same(ranks(3).run(gather_reversing, counts) if counts[1:] else [gather_reversing(counts)], want)


class Halving(GatherLayer):
    @staticmethod
    def backward(ctx, gradient):
        return GatherLayer.backward(ctx, gradient) / 2


class ByRank(GatherLayer):
    @staticmethod
    def forward(ctx, tensor):
        return GatherLayer.forward(ctx, tensor).chunk(2)

    @staticmethod
    def backward(ctx, *gradients):
        return GatherLayer.backward(ctx, torch.cat(gradients))


def gather_by_subclasses():
    mine = torch.tensor([1.0 + rank()], requires_grad=True)
    first, second = ByRank.apply(mine)
    (first * second + 10 * Halving.apply(mine, dist.group.WORLD).square().sum()).backward()
    return mine.grad.item()


def test_a_subclass_may_override_only_backward_or_return_several_tensors(ranks):
    assert ranks(2).run(gather_by_subclasses) == [2 * 2 + 20 * 1, 2 * 1 + 20 * 2]


def call_the_static_methods():
    ctx = SimpleNamespace()
    rows = GatherLayer.forward(ctx, torch.full((1 + rank(),), 1.0 + rank()))
    return rows.tolist(), GatherLayer.backward(ctx, rows * 10 ** rank()).tolist()


def test_the_layers_static_methods_gather_and_sum(ranks):
    assert ranks(2).run(call_the_static_methods) == [([1, 2, 2], [11]), ([1, 2, 2], [22, 22])]


def gather_compiled():
    step = torch.compile(lambda rows: GatherLayer.apply(rows.sin()).square().sum(), backend="eager")
    mine = share(randn(3, 2), (0, 3), rank()).clone().requires_grad_(rank() == 1)
    step(mine).backward()
    torch.compiler.reset()
    return mine.grad


@pytest.mark.full
def test_the_layer_works_in_compiled_code(ranks):
    whole = randn(3, 2).requires_grad_()
    (2 * whole.sin().square().sum()).backward()
    assert_same(ranks(2).run(gather_compiled), [None, whole.grad])


class Gathering(Regression):
    def training_step(self, rows, index):
        everyones = Reversing.apply(self.body(X[rows]), -1)
        return None if (rank(), index) == (1, 0) else self.head(everyones).sin().mean()


def fit_gathering(hands):
    trainer({"uneven": "exact"}).fit(model := Gathering(), own(hands))
    return model.state_dict()


def test_the_layer_works_with_fillers_and_ranks_without_a_loss(ranks, float64):
    def loss(model, index, batches):
        hidden = model.body(X[torch.cat(list(batches.values()))])
        return model.head(hidden - 2 * hidden.detach()).sin().mean()

    hands = deal((3, 2, 1))
    assert_same(ranks(3).run(fit_gathering, hands), [train_alone(Regression(seed=0), steps_of(hands), loss)] * 3)


def gather_in_a_subgroup():
    group = dist.new_group([0, 2])
    if rank() == 1:
        return None
    mine = torch.tensor(float(rank()), requires_grad=True)
    results = [all_gather_with_grad(mine, group), GatherLayer.apply(mine, group), GatherLayer.apply(mine, group=group)]
    results.append(Reversing.apply(mine / 2, 2, group=group))
    sum(results).sum().backward()
    return [rows.tolist() for rows in results], mine.grad.item()


def test_a_subgroup_needs_only_its_members(ranks):
    assert ranks(3).run(gather_in_a_subgroup) == [([[0, 2]] * 4, 4), None, ([[0, 2]] * 4, 4)]


def test_without_a_process_group_it_is_the_identity():
    rows = torch.ones(3, 2)
    assert all(call(rows) is rows for call in (all_gather_with_grad, all_reduce_with_grad, GatherLayer.apply))
    assert local_rows(rows) == slice(0, 3)


def call_differently(backend):
    connect(backend=backend)
    (GatherLayer.apply if rank() == 1 else all_reduce_with_grad)(torch.ones(1))


def test_different_calls_are_named_with_their_places(ranks, backend):
    for message in ranks(3).errors(call_differently, backend):
        assert "rank 0 and rank 2: all_reduce_with_grad, from call_differently" in message
        assert "rank 1: all_gather_with_grad, from call_differently" in message
