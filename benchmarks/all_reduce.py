"""Our shared-memory all-reduce beside gloo's: python benchmarks/all_reduce.py [--ranks 2]"""

import argparse

import torch
import torch.distributed as dist
from harness import describe_machine, median_seconds, on_ranks, print_header, print_row

from lightning_ddpx.comm.groups import connect
from lightning_ddpx.comm.transports.base import LentBuffer

CPU = torch.device("cpu")


def measure(mib: int) -> dict[str, float]:
    transport = connect(backend="shm").transport(CPU)
    values = torch.randn(mib * 2**18, generator=torch.Generator().manual_seed(dist.get_rank()))
    bucket = transport.buffer(len(values), values.dtype, CPU)
    bucket.tensor.copy_(values)
    transport.start_average([bucket], background=False)()
    dist.all_reduce(values)
    torch.testing.assert_close(bucket.tensor, values / dist.get_world_size())

    values.zero_()  # repeated sums would overflow
    lent = LentBuffer(len(values), values.dtype, CPU)
    lent.tensor = values
    contenders = {
        "gloo": lambda: dist.all_reduce(values),  # only sums, while ours also divides
        "bucket": lambda: transport.start_average([bucket], background=False)(),
        "ordinary": lambda: transport.start_average([lent], background=False)(),
        "floor": lambda: bucket.tensor.sum(),  # each rank must read as many bytes as one tensor has
    }
    return median_seconds(contenders, rounds=15, repeats=max(3, 100 // mib))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    size = parser.parse_args().ranks
    print(f"{describe_machine()}; {size} ranks of one thread, float32")
    print_header(
        "MiB", "gloo", "ours, on a bucket", "ratio", "ours, on an ordinary tensor", "ratio", "reading alone", "ratio"
    )
    for mib in (1, 25, 100):
        gloo, *ours = on_ranks(size, measure, mib)[0].values()
        cells = [cell for seconds in ours for cell in (f"{seconds * 1e3:.3g} ms", f"{gloo / seconds:.1f}x")]
        print_row(mib, f"{gloo * 1e3:.3g} ms", *cells)
