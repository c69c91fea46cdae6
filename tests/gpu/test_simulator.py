"""The other tests here prove something only if the simulator enforces its rules."""

import pytest
import torch
import torch.distributed as dist

from tests import simulator
from tests.gpu.devices import host_waits
from tests.ranks import rank


def break_the_devices_rules():
    on_gpu = torch.arange(3.0, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu + torch.ones(3)
    late = on_gpu.to("cpu", non_blocking=True)
    too_early = late.clone()
    with host_waits() as waits:
        on_gpu.nonzero().sum().item()
    return too_early.isnan().all().item(), late.tolist(), len(waits)


def test_devices_do_not_mix_and_a_copy_to_the_host_arrives_at_its_next_wait(simulated_gpus):
    assert simulated_gpus(1).run(break_the_devices_rules) == [(True, [0, 1, 2], 2)]


def swap_two_collectives():
    tensors = [torch.ones(size, device="cuda") for size in (1, 2)][:: -1 if rank() else 1]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for work in works:
        with pytest.raises(RuntimeError, match="paired different collectives"):
            work.wait()
    return [tensor.isnan().all().item() for tensor in tensors]


def test_collectives_are_paired_by_their_order(simulated_gpus):
    assert simulated_gpus(2).run(swap_two_collectives) == [[True, True]] * 2


def test_it_says_why_it_cannot_run(simulated_gpus, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "g++" in simulator.why_unavailable()
    monkeypatch.setattr(torch, "__version__", "2.14.1")
    assert "this is 2.14.1" in simulator.why_unavailable()
