import contextlib
import copy
import logging
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint

from lightning_ddpx import DistributedDataParallel, GradientSynchronizer, GradSyncStrategy
from lightning_ddpx.comm.transports import gloo
from lightning_ddpx.sync.wrapper import replica_of
from tests.oracles import assert_same, gradients, randn
from tests.ranks import rank

MODES = ["overlapped", "synchronous"]
pytestmark = pytest.mark.usefixtures("float64")


def network(seed=0, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))


def loss_of(model, number):
    return model(randn(3 + number, 4, seed=number)).square().mean()


def mean_gradients(model, numbers):
    model.zero_grad()
    (sum(loss_of(model, number) for number in numbers) / len(numbers)).backward()
    return gradients(model)


def wrapped(model, **options):
    return contextlib.closing(DistributedDataParallel(model, **{"bucket_size_mb": 1e-4} | options))


def watch_the_last_layer(backend, mode):
    """Whether the last layer's gradient is averaged while backward is held up in the first."""
    model, seen = network(rank()), []
    want = mean_gradients(network(), [0, 1])["4.bias"]
    # Buckets as small as these would be added up only when they are waited for.
    with mock.patch.object(gloo, "ONE_HOP_BYTES", 0), wrapped(model, backend=backend, grad_sync=mode) as wrapper:
        loss_of(wrapper, rank()).backward()
        bucket = next(
            one for one in replica_of(wrapper).reducer.buckets if any(p is model[4].bias for p in one.parameters)
        )
        view = bucket.views[[p is model[4].bias for p in bucket.parameters].index(True)].numpy().ctypes.data
        model.zero_grad()
        bucket.buffer.tensor.zero_()

        def hold_up(_):
            deadline = time.monotonic() + (20 if mode == "overlapped" else 0.3)
            offset = (view - bucket.buffer.tensor.data_ptr()) // 8
            while not torch.allclose(bucket.buffer.tensor[offset], want) and time.monotonic() < deadline:
                time.sleep(0.01)
            seen.append(torch.allclose(bucket.buffer.tensor[offset], want))

        model[0].weight.register_hook(hold_up)
        loss_of(wrapper, rank()).backward()
    return seen


@pytest.mark.parametrize("mode", MODES)
def test_only_overlapped_buckets_are_averaged_while_backward_runs(ranks, backend, mode):
    assert ranks(2).run(watch_the_last_layer, backend, mode) == [[mode == "overlapped"]] * 2


def without_sync():
    with wrapped(network(rank()), grad_sync="no_sync") as never:
        loss_of(never, rank()).backward()
    with wrapped(network(rank())) as wrapper, wrapper.no_sync():
        loss_of(wrapper, rank()).backward()
    closed = wrapper.module
    local = gradients(closed)
    return gradients(never.module), local, mean_gradients(closed, [rank()])


def test_no_sync_and_close_leave_local_gradients_on_rank_zeros_weights(ranks):
    for number, results in enumerate(ranks(2).run(without_sync)):
        assert_same(results, (mean_gradients(network(), [number]),) * 3)


def keep_gradients(backend, mode, alias):
    with wrapped(network(width=200), backend=backend, grad_sync=mode, bucket_size_mb=0.1) as wrapper:
        kept, addresses = [], []
        for step in range(5):
            wrapper.zero_grad()
            loss_of(wrapper, rank() + step).backward()
            addresses.append(wrapper.module[2].weight.grad.data_ptr())
            if step >= 2 and rank() == 0:
                kept.append(
                    {name: p.grad.detach() if alias else p.grad for name, p in wrapper.module.named_parameters()}
                )
        return kept, addresses, gradients(wrapper.module)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("alias", [False, True])
def test_buckets_are_reused_but_never_overwrite_a_gradient_that_the_user_kept(ranks, backend, mode, alias):
    (kept, _, _), (_, addresses, last) = ranks(2).run(keep_gradients, backend, mode, alias)
    assert_same(kept, [mean_gradients(network(width=200), [step, step + 1]) for step in (2, 3, 4)])
    assert_same(last, kept[-1])
    assert len(set(addresses[1:])) == 1


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.complex128)
        self.scales = nn.ParameterList(torch.ones(3, dtype=dtype) for dtype in dtypes)
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.count = nn.Parameter(torch.tensor(3), requires_grad=False)
        self.conv.bias.register_hook(lambda gradient: 2 * gradient)

    def forward(self, x):
        scales = sum((scale * x.flatten()[0].round()).abs().sum() for scale in self.scales)
        return self.conv(x).square().mean() + scales + self.empty.sum()


def sync_mixed(backend, mode):
    with wrapped(Mixed(), backend=backend, grad_sync=mode, bucket_size_mb=25) as wrapper:
        wrapper.module.conv.weight.register_post_accumulate_grad_hook(
            lambda p: p.grad.clamp_(-0.5, 0.5) is None or None
        )
        wrapper(3 * randn(2, 2, 3, 3, seed=rank())).backward()
        assert wrapper.module.conv.weight.grad.stride() == wrapper.module.conv.weight.stride()
        return gradients(wrapper.module)


@pytest.mark.parametrize("mode", MODES)
def test_dtypes_memory_formats_and_user_hooks(ranks, backend, mode):
    local = []
    for number in range(2):
        (model := Mixed())(3 * randn(2, 2, 3, 3, seed=number)).backward()
        model.conv.weight.grad.clamp_(-0.5, 0.5)
        local.append(gradients(model))
    want = {name: None if one is None else (one + local[1][name]) / 2 for name, one in local[0].items()}
    assert_same(ranks(2).run(sync_mixed, backend, mode), [want, want])


def change(model):
    model[2] = nn.Linear(4, 4)
    model.append(nn.Linear(1, 2))


def change_the_model(mode):
    model = network(rank()).float()
    with wrapped(model, grad_sync=mode) as wrapper:
        wrapper(torch.ones(1, 4, dtype=torch.float32)).sum().backward()
        model.double().zero_grad()
        loss_of(wrapper, rank()).backward()
        converted = gradients(model)
        change(model)
        model.zero_grad()
        loss_of(wrapper, rank()).backward()
        return converted, gradients(model)


@pytest.mark.parametrize("mode", MODES)
def test_parameters_may_be_converted_replaced_and_added(ranks, mode):
    model = network().float().double()
    converted = mean_gradients(model, [0, 1])
    change(model)
    assert_same(ranks(2).run(change_the_model, mode), [(converted, mean_gradients(model, [0, 1]))] * 2)


def two_wrappers(backend):
    first, second = network(rank()), network(5 + rank())
    with wrapped(first, backend=backend, grad_sync="overlapped") as one, wrapped(second, backend=backend) as two:
        (loss_of(one, rank()) + loss_of(two, rank())).backward()
        return gradients(first), gradients(second)


def test_two_wrappers_in_one_backward(ranks, backend):
    want = mean_gradients(network(0), [0, 1]), mean_gradients(network(5), [0, 1])
    assert_same(ranks(2).run(two_wrappers, backend), [want, want])


def fail_and_retry(mode):
    with wrapped(network(), grad_sync=mode) as wrapper:
        handle = wrapper.module[0].weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss_of(wrapper, 7).backward()
        handle.remove()
        wrapper.zero_grad()
        loss_of(wrapper, rank()).backward()
        return gradients(wrapper.module)


def test_after_a_failed_backward_the_next_is_right_or_refused(ranks):
    assert_same(ranks(2).run(fail_and_retry, "synchronous"), [mean_gradients(network(), [0, 1])] * 2)
    assert all("the last backward failed" in message for message in ranks(2).errors(fail_and_retry, "overlapped"))


def buffers_seen(broadcast):
    model = nn.BatchNorm1d(2)
    model.running_mean.fill_(10 + rank())
    with wrapped(model, broadcast_buffers=broadcast) as wrapper:
        seen = [model.running_mean[0].item()]
        model.register_forward_pre_hook(lambda *_: seen.append(model.running_mean[0].item()))
        model.running_mean.fill_(20 + rank())
        (wrapper(randn(3, 2)) + wrapper(randn(3, 2, seed=rank()))).square().sum().backward()
        if rank() == 1:  # evaluation involves no other rank
            wrapper.eval()(randn(3, 2))
        return seen[:2]


def test_buffers_are_broadcast_if_asked(ranks):
    assert ranks(2).run(buffers_seen, True) == [[10, 20], [10, 20]]
    assert ranks(2).run(buffers_seen, False) == [[10, 20], [11, 21]]


def wrap_different_models():
    messages = []
    for odd in (network(width=5), network().float(), network()[:3], network().requires_grad_(False)):
        with pytest.raises(RuntimeError) as raised:
            DistributedDataParallel(odd if rank() == 2 else network())
        messages.append(str(raised.value))
    return messages


def test_different_models_are_refused_on_every_rank(ranks):
    for wider, single, shorter, frozen in ranks(3).run(wrap_different_models):
        assert "rank 0 has 0.weight of shape (4, 4)" in wider and "rank 2 has 0.weight of shape (5, 4)" in wider
        assert "float32" in single and "4.weight" in shorter and "frozen" in frozen


def name_unused():
    model = nn.ModuleDict({"everyone": network(), "one": network(), "nobody": nn.Linear(1, 1)})
    model.forward = lambda x: model["everyone"](x) + (model["one"](x) if rank() else 0)
    with mock.patch.object(logging.getLogger("lightning_ddpx"), "warning") as warning, wrapped(model) as wrapper:
        for _ in range(102):
            loss_of(wrapper, rank()).backward()
    return [call.args[0] for call in warning.call_args_list]


def test_parameters_that_no_rank_uses_are_named_once(ranks):
    (message,), nothing = ranks(2).run(name_unused)
    assert "gradient for nobody.weight, nobody.bias in" in message and not nothing


def with_hook(name, mode):
    state = (
        powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2, min_compression_rate=1) if "SGD" in name else None
    )
    hook = getattr(powerSGD_hook if state else default_hooks, name)
    results = []
    for wrap in (nn.parallel.DistributedDataParallel, lambda one: DistributedDataParallel(one, grad_sync=mode)):
        wrapper = wrap(network(width=32).float())
        # torch refuses bf16 on a CPU, by the hook's name.
        wrapper.register_comm_hook(copy.deepcopy(state), lambda state, bucket: hook(state, bucket))
        for _ in range(4):
            wrapper.zero_grad()
            wrapper(randn(2, 4, seed=rank()).float()).square().mean().backward()
        results.append(gradients(wrapper.module))
    wrapper.close()
    return results


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["fp16_compress_hook", "bf16_compress_hook", "powerSGD_hook"])
def test_communication_hooks_do_what_they_do_in_torch(ranks, name, mode):
    (torchs, ours), (_, others) = ranks(2).run(with_hook, name, mode)
    assert_same(ours, others, tolerance=0)
    # Two rows on each of two ranks give gradients of rank 4, which PowerSGD then keeps whole.
    assert_same(ours, torchs, tolerance=1e-3 if "SGD" in name else 0)


def sync_by_hand(strategy):
    model, synchronizer = network(), GradientSynchronizer(strategy, bucket_size_mb=1e-4)
    synchronizer.prepare(model.parameters())
    for _ in range(3):
        model.zero_grad()
        loss_of(model, rank()).backward()
        for parameter in list(model.parameters())[: rank() : -1]:  # each rank forgets some
            synchronizer.add_gradient(parameter)
        synchronizer.sync_all()
        synchronizer.clear()
    return gradients(model)


@pytest.mark.parametrize("strategy", GradSyncStrategy)
def test_the_synchronizer_by_hand_drops_no_gradient(ranks, strategy):
    numbers = [[0], [1], [2]] if strategy is GradSyncStrategy.NO_SYNC else [[0, 1, 2]] * 3
    assert_same(ranks(3).run(sync_by_hand, strategy), [mean_gradients(network(), some) for some in numbers])


def test_without_a_process_group_both_change_nothing():
    with wrapped(network()) as wrapper:
        loss_of(wrapper, 0).backward()
    assert_same([gradients(wrapper.module), sync_by_hand("overlapped")], [mean_gradients(network(), [0])] * 2)
    assert not isinstance(wrapper, nn.parallel.DistributedDataParallel)


@pytest.mark.parametrize(
    "options",
    [{"backend": "mpi"}, {"backend": "nccl"}, {"grad_sync": "fast"}, {"bucket_size_mb": 0}, {"device_ids": [0]}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DistributedDataParallel(network(), **options)


class Reused(nn.Linear):
    """Its one gradient arrives in two passes, so the only bucket has left before the second part."""

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(super().forward, x.requires_grad_(), use_reentrant=True).sin()
        return x.sum()


def sync_reused():
    torch.manual_seed(0)
    with wrapped(model := Reused(4, 4, bias=False), backend="gloo") as wrapper:
        wrapper(randn(4, seed=rank())).backward()
    return gradients(model)


def test_a_gradient_that_grows_after_the_last_bucket_has_left_is_not_lost(ranks):
    torch.manual_seed(0)
    model = Reused(4, 4, bias=False)
    (sum(model(randn(4, seed=number)) for number in range(2)) / 2).backward()
    assert_same(ranks(2).run(sync_reused), [gradients(model)] * 2)
