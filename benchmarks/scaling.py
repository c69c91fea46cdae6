"""How the cost of a sync grows with the model and with the ranks: python benchmarks/scaling.py"""

import contextlib
import statistics
import time

import torch
import torch.distributed as dist
from harness import describe_machine, on_ranks, print_header, print_row
from training import wide

from lightning_ddpx import DistributedDataParallel
from lightning_ddpx.comm.groups import find_team


def sync_seconds(layers: int) -> float:
    """The median time that a step spends averaging."""
    model, meter, times = DistributedDataParallel(wide(layers)), find_team().meter, []
    for _ in range(6):
        before = meter.syncing_seconds
        model.zero_grad()
        model(torch.randn(32, 2048)).square().mean().backward()
        times.append(meter.syncing_seconds - before)
    return statistics.median(times[1:])


def crowded() -> tuple[float, float, float]:
    """The gradient's error, a step's processor time, and the share of a core that is used while rank 0 sleeps."""
    torch.manual_seed(0)
    network, batches = wide(1), torch.randn(dist.get_world_size(), 32, 2048)
    (want,) = torch.autograd.grad(network(batches).square().mean(), network[0].weight)
    with contextlib.closing(DistributedDataParallel(network)) as model:

        def steps(count: int, pause: float) -> float:
            start = time.process_time()
            for _ in range(count):
                time.sleep(pause if dist.get_rank() == 0 else 0)
                model.zero_grad()
                model(batches[dist.get_rank()]).square().mean().backward()
            return (time.process_time() - start) / count

        steps(2, 0)
        busy, idle = steps(5, 0), steps(2, 1)
    return ((network[0].weight.grad - want).norm() / want.norm()).item(), busy, max(idle - busy, 0)


if __name__ == "__main__":
    print(describe_machine())
    print_header("parameters", "averaging, two ranks", "for each 100 MiB")
    for layers in (6, 15, 30, 60):
        seconds, mib = max(on_ranks(2, sync_seconds, layers)), layers * 2049 * 2048 / 2**18
        print_row(f"{mib * 2**18 / 1e6:.0f} million", f"{seconds * 1e3:.0f} ms", f"{seconds * 1e5 / mib:.1f} ms")
    print_header("ranks", "relative error of the gradient", "processor time a step and rank", "core used while waiting")
    for size in (2, 4, 8):
        error, busy, idle = map(statistics.mean, zip(*on_ranks(size, crowded), strict=True))
        print_row(size, f"{error:.0e}", f"{busy * 1e3:.0f} ms", f"{idle:.1%}")
