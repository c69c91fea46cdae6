import pytest
import torch
import torch.distributed as dist

from lightning_ddpx import GatherLayer, GatherMixin, all_gather_with_grad, all_reduce_with_grad, local_rows
from lightning_ddpx.comm.groups import connect
from tests.oracles import assert_same, randn, share
from tests.ranks import rank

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


def gather_a_placeholder():
    weight = torch.ones(2, 3, requires_grad=True)
    all_gather_with_grad(weight if rank() else torch.empty(0, 3)).sum().backward()
    return weight.grad


def test_an_empty_rank_need_not_require_a_gradient(ranks):
    assert_same(ranks(2).run(gather_a_placeholder), [None, torch.full((2, 3), 2.0, dtype=torch.float64)])


def gather_badly(backend):
    connect(backend=backend)
    messages = []
    for call, good, bad in [
        (all_gather_with_grad, torch.zeros(8, 64), torch.zeros(8, 32)),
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
    for (shape, dtype, kind, rows, keys), after in ranks(3).run(gather_badly, backend):
        assert "rank 0 has shape (8, 64) but rank 1 has (8, 32)" in shape
        assert all(part in dtype for part in ("float64", "float32", "(8, 64)", "(7, 64)"))
        assert "rank 1 passed a list" in kind
        assert "(8, 64) but rank 1 has (7, 64)" in rows
        assert "'x'" in keys and "'y'" in keys
        assert after == [0, 1, 2]


def gather_a_dict():
    items = [("x", torch.tensor([rank()])), ("y", (torch.tensor([10 + rank()]), [None, torch.tensor([20 + rank()])]))]
    return GatherMixin().all_gather_with_grad(dict(items[::-1] if rank() else items))


def test_the_mixin_matches_dicts_by_key(ranks):
    want = {"x": torch.tensor([0, 1]), "y": (torch.tensor([10, 11]), [None, torch.tensor([20, 21])])}
    assert_same(ranks(2).run(gather_a_dict), [want, want])


def gather_in_a_subgroup():
    group = dist.new_group([0, 2])
    return None if rank() == 1 else all_gather_with_grad(torch.tensor([rank()]), group).tolist()


def test_a_subgroup_needs_only_its_members(ranks):
    assert ranks(3).run(gather_in_a_subgroup) == [[0, 2], None, [0, 2]]


def test_without_a_process_group_it_is_the_identity():
    rows = torch.ones(3, 2)
    assert all(call(rows) is rows for call in (all_gather_with_grad, all_reduce_with_grad, GatherLayer.apply))
    assert local_rows(rows) == slice(0, 3)


def call_differently(backend):
    connect(backend=backend)
    (all_gather_with_grad if rank() == 1 else all_reduce_with_grad)(torch.ones(1))


def test_different_calls_are_named_with_their_places(ranks, backend):
    for message in ranks(3).errors(call_differently, backend):
        assert "rank 0 and rank 2: all_reduce_with_grad, from call_differently" in message
        assert "rank 1: all_gather_with_grad" in message
