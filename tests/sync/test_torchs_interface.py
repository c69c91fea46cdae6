"""The arguments and members of torch's wrapper, on ours."""

import inspect
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from lightning_ddpx import DDPXStrategy, DistEmbedding, DistributedDataParallel, all_gather_with_grad, fabric
from tests.oracles import assert_same, gradients, randn
from tests.ranks import rank
from tests.sync.test_wrapper import loss_of, mean_gradients, network, wrapped
from tests.trainer.jobs import Regression, trainer

pytestmark = pytest.mark.usefixtures("float64")
TORCHS = inspect.signature(nn.parallel.DistributedDataParallel).parameters


def wrap_alone(**arguments):
    return DistributedDataParallel(network(), **arguments)


each_taker = pytest.mark.parametrize("take", [wrap_alone, DDPXStrategy, fabric.DDPXStrategy])


@each_taker
def test_every_argument_of_torch_is_taken_at_its_default(take):
    defaults = {name: one.default for name, one in TORCHS.items() if name != "module"}
    assert take(**defaults).broadcast_buffers is True
    assert defaults.keys() <= inspect.signature(DDPXStrategy).parameters.keys()


@each_taker
@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"bucket_cap_mb_list": [1, 25]}, "bucket_size_mb"),
        ({"bucket_cap_mb_list": [1], "bucket_cap_mb": 2}, "Give one"),
        ({"delay_all_reduce_named_params": []}, "synchronous"),
        ({"param_to_hook_all_reduce": torch.ones(1)}, "synchronous"),
        ({"mixed_precision": object()}, "autocast"),
        ({"forward_sync_buffers": True, "broadcast_buffers": False}, "Give one"),
        ({"init_sync": "no"}, "True or False"),
        ({"batched_grad_copy": 1.5}, "True or False"),
        ({"dim": "rows"}, "integer"),
        ({"bucket_cap": 1}, "does not support"),
    ],
)
def test_a_refusal_says_what_to_use(take, arguments, advice):
    with pytest.raises((TypeError, ValueError), match=advice) as error:
        take(**arguments)
    assert next(iter(arguments)) in str(error.value)


@pytest.mark.parametrize("name", ["device_ids", "process_group", "device_mesh"])
def test_a_strategy_chooses_devices_and_ranks_itself(name):
    with pytest.raises(TypeError, match=f"{name}: a strategy"):
        DDPXStrategy(**{name: [0]})


def test_the_output_stays_on_the_modules_device():
    assert wrap_alone(output_device="cpu").output_device is None
    with pytest.raises(ValueError, match="output_device=cuda:1 is not the module's device, cpu"):
        wrap_alone(output_device="cuda:1")
    with pytest.raises(TypeError, match="Pass output_device by name"):
        DistributedDataParallel(network(), None, 0)


def watch_copies(**arguments):
    """Whose weight and buffer this rank has at the start, and whose buffer after a forward."""
    torch.manual_seed(rank())
    model = nn.Linear(4, 1)
    model.register_buffer("mark", torch.tensor(rank()))
    nn.init.constant_(model.bias, rank())
    switch_off = arguments.pop("switch_off", False)
    with warnings.catch_warnings(record=True) as said, wrapped(model, **arguments) as wrapper:
        seen = [model.bias.item(), model.mark.item()]
        model.mark.fill_(rank())
        wrapper.forward_sync_buffers &= not switch_off
        loss_of(wrapper, 0).backward()
    return *seen, model.mark.item(), any("weight on rank 1 differs" in str(one.message) for one in said)


@pytest.mark.parametrize(
    ("arguments", "owners"),
    [
        ({}, (0, 0, 0)),
        ({"broadcast_buffers": False}, (0, 1, 1)),
        ({"forward_sync_buffers": False}, (0, 0, 1)),
        ({"switch_off": True}, (0, 0, 1)),
        ({"init_sync": False}, (1, 1, 0)),
    ],
)
def test_what_is_copied_from_rank_zero(ranks, arguments, owners):
    (*_, is_warned), (*theirs, _) = ranks(2).run(watch_copies, **arguments)
    assert tuple(theirs) == owners and is_warned == ("init_sync" in arguments)


def accumulate_by_the_flag():
    model = network(rank())
    wrapper = DistributedDataParallel(model, device_mesh=init_device_mesh("cpu", (2,)), bucket_cap_mb_list=[1e-4] * 2)
    wrapper.require_backward_grad_sync = False
    (loss_of(wrapper, rank()) / 2).backward()
    local = gradients(model)
    wrapper.require_backward_grad_sync = True
    (loss_of(wrapper, rank() + 2) / 2).backward()
    assert "bucket_size_mb=0.0001" in repr(wrapper)
    wrapper.close()
    return {name: 2 * one for name, one in local.items()}, gradients(model)


def test_require_backward_grad_sync_accumulates(ranks):
    want = [(mean_gradients(network(), [one]), mean_gradients(network(), range(4))) for one in range(2)]
    assert_same(ranks(2).run(accumulate_by_the_flag), want)


def train_joined(counts, zero=False, options=None, device="cpu", **joining):
    model = nn.Sequential(nn.BatchNorm1d(4), network(rank())).to(device)
    wrapper = DistributedDataParallel(model, bucket_cap_mb=1e-4, **options or {})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for _ in range(2):
        with Join([wrapper, optimizer], **joining) if zero else wrapper.join(**joining):
            for step in range(counts[rank()]):
                optimizer.zero_grad()
                wrapper(randn(3, 4, seed=10 * step + rank()).to(device)).square().mean().backward()
                optimizer.step()
    wrapper.close()
    return {name: one.cpu() for name, one in model.state_dict().items()}


def train_on_all_batches(counts, divides_by_all):
    model = nn.Sequential(nn.BatchNorm1d(4), network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in [*range(max(counts))] * 2:
        active = [one for one, count in enumerate(counts) if step < count]
        optimizer.zero_grad()
        total = sum(model(randn(3, 4, seed=10 * step + one)).square().mean() for one in active)
        (total / len(counts if divides_by_all else active)).backward()
        optimizer.step()
    return {name: one.detach() for name, one in model.named_parameters()}


def assert_trained_on_all(results, counts, divides_by_all):
    want = train_on_all_batches(counts, divides_by_all)
    assert_same([{name: one[name] for name in want} for one in results], [want] * len(counts))
    assert_same(results, results[:1] * len(counts), 0)
    assert results[0]["0.num_batches_tracked"] == 2 * max(counts)


@pytest.mark.rotate
@pytest.mark.parametrize("grad_sync", ["synchronous", "overlapped"])
@pytest.mark.parametrize("divides_by_all", [True, False])
@pytest.mark.parametrize("counts", [(2, 4, 3), (0, 1, 3), (2, 2, 2)])
def test_join_trains_on_every_batch(ranks, backend, grad_sync, counts, divides_by_all):
    options = {"backend": backend, "grad_sync": grad_sync}
    joining = {"divide_by_initial_world_size": divides_by_all}
    results = ranks(3).run(train_joined, counts, options=options, **joining)
    assert_trained_on_all(results, counts, divides_by_all)


def test_join_works_beside_another_joinable(ranks):
    assert_trained_on_all(ranks(2).run(train_joined, (2, 4), zero=True), (2, 4), True)


def join_after_an_uneven_fit(zero):
    trainer().fit(Regression(), DataLoader(range(5), batch_size=2))
    return train_joined((2, 4), zero)


@pytest.mark.parametrize("zero", [False, True])
def test_join_works_while_torchs_calls_are_watched(ranks, zero):
    assert_trained_on_all(ranks(2).run(join_after_an_uneven_fit, zero), (2, 4), True)


def test_join_on_gpus(gpus):
    assert_trained_on_all(gpus(2).run(train_joined, (2, 4), device="cuda"), (2, 4), True)


def test_join_can_throw_on_all_ranks(ranks):
    errors = ranks(2).errors(train_joined, (1, 2), throw_on_early_termination=True)
    assert all("exhausted" in error for error in errors)


def gather_while_joined():
    model = network(rank())
    with wrapped(model) as wrapper, wrapper.join(divide_by_initial_world_size=False):
        if rank():
            all_gather_with_grad(wrapper(randn(rank(), 4, seed=rank()))).square().mean().backward()
    return gradients(model)


def test_a_rank_that_has_joined_stands_in_for_a_gather(ranks):
    alone = network()
    alone(torch.cat([randn(one, 4, seed=one) for one in (1, 2)])).square().mean().backward()
    assert_same(ranks(3).run(gather_while_joined), [gradients(alone)] * 3)


def join_with_a_table():
    with DistributedDataParallel(DistEmbedding(shape=(4, 2))).join():
        pass


def test_join_refuses_a_table(ranks):
    assert all("join cannot train a DistEmbedding" in error for error in ranks(2).errors(join_with_a_table))


def with_a_wrong_bucket(state, bucket: int):
    pass


def with_a_wrong_result(state, bucket: dist.GradBucket) -> int:
    pass


@pytest.mark.parametrize(
    ("hook", "kind", "words"),
    [
        (1, TypeError, "must be callable"),
        (lambda bucket: None, TypeError, r"must take \(state, bucket\)"),
        (with_a_wrong_bucket, ValueError, "bucket annotation should be dist.GradBucket"),
        (with_a_wrong_result, ValueError, "return annotation should be torch.futures.Future"),
    ],
)
def test_a_hook_is_checked_when_it_is_registered(hook, kind, words):
    with pytest.raises(kind, match=words):
        wrap_alone().register_comm_hook(None, hook)
    with pytest.raises((TypeError, ValueError), match="hook"):
        DDPXStrategy(ddp_comm_hook=hook)
    wrap_alone().register_comm_hook(None, default_hooks.fp16_compress_hook)
