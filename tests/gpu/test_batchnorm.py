import contextlib

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ddpx import DistributedDataParallel
from lightning_ddpx.sync.batchnorm import synchronize_batch_norm
from tests.gpu.devices import host_waits, on_cpu
from tests.oracles import assert_same, randn, share
from tests.ranks import rank
from tests.rotation import seeds
from tests.sync import test_routine
from tests.sync.test_batchnorm import OPTIONS, network, train


def train_on_gpus(counts, options, layout):
    synchronize_batch_norm(model := network(options).to("cuda", memory_format=layout))

    def rows(batch):
        return share(batch, counts, rank()).to("cuda", memory_format=layout)

    with contextlib.closing(DistributedDataParallel(model, broadcast_buffers=False)) as wrapper:
        found, state = train(model, wrapper, rows, len(counts))
    return found, on_cpu(state)


@pytest.mark.rotate
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("counts", [(6, 1), (0, 5, 2)])
def test_gradients_and_statistics_are_those_of_the_whole_batch(gpus, counts, options, layout):
    model = network(options)
    want = train(model, model, lambda batch: batch, 1)
    assert_same(gpus(len(counts)).run(train_on_gpus, counts, options, layout), [want] * len(counts), 1e-9)


@pytest.mark.parametrize("seed", seeds(40, usual=3))
def test_layers_and_rows_may_change_from_step_to_step(gpus, seed):
    want = test_routine.train_drawn_alone(seed)
    got = gpus(len(want)).run(test_routine.train_drawn, seed, "nccl", "cuda")
    torch.testing.assert_close(got, want, atol=1e-8, rtol=1e-8)


@pytest.mark.parametrize("twist", [None, "returns None", "logs"])
def test_it_adds_no_round_to_a_regular_step(gpus, twist):
    (_, without, _), _ = gpus(2).run(test_routine.fit_normalized, None, False, "cuda")
    for weights, rounds, _ in gpus(2).run(test_routine.fit_normalized, twist, True, "cuda"):
        assert_same(weights, test_routine.fit_normalized_alone(twist))
        assert rounds == without == 3


def test_its_rounds_return_once_a_rank_reads_a_synced_value_between_its_calls(gpus):
    for weights, rounds, _ in gpus(2).run(test_routine.fit_normalized, "logs and reads", True, "cuda"):
        assert_same(weights, test_routine.fit_normalized_alone())
        assert rounds > 3


def test_a_gradient_penalty_is_that_of_one_process(gpus):
    want = test_routine.train_with_a_penalty_alone()
    assert_same(gpus(2).run(test_routine.train_with_a_penalty, (3, 4), "cuda"), [want] * 2, 1e-7)


class Passes(TorchDispatchMode):
    """The operators that read or write a tensor of this size."""

    def __init__(self, numel):
        super().__init__()
        self.numel, self.names = numel, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and any(isinstance(one, torch.Tensor) and one.numel() == self.numel for one in args):
            self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


IMAGES, SLOPES = (randn(8, 3, 5, 7, seed=seed).bfloat16() for seed in (0, 1))


def step_in_half_precision(layout, affine):
    synchronize_batch_norm(layer := nn.BatchNorm2d(3, affine=affine).to("cuda", torch.float32))
    x, slope = (share(one, (4, 4), rank()).to("cuda", memory_format=layout) for one in (IMAGES, SLOPES))
    with Passes(x.numel()) as passes, host_waits() as waits:
        with torch.autocast("cuda", torch.bfloat16):
            output = layer(x.requires_grad_())
        (gradient,) = torch.autograd.grad(output, x, slope)
    return passes.names, waits, output.is_contiguous(memory_format=layout), output.detach().cpu(), gradient.cpu()


@pytest.mark.parametrize(("layout", "affine"), [(torch.contiguous_format, False), (torch.channels_last, True)])
def test_only_torchs_four_fused_kernels_pass_over_the_rows(gpus, layout, affine):
    names, waits, kept_layout, outputs, slopes = zip(*gpus(2).run(step_in_half_precision, layout, affine), strict=True)
    fused = ["batch_norm_stats", "batch_norm_elemt", "batch_norm_backward_reduce", "batch_norm_backward_elemt"]
    assert (names, waits, kept_layout) == ((fused, fused), ([], []), (True, True))
    (want := nn.BatchNorm2d(3)(whole := IMAGES.double().requires_grad_())).backward(SLOPES.double())
    torch.testing.assert_close((torch.cat(outputs), torch.cat(slopes)), (want.bfloat16(), whole.grad.bfloat16()))
