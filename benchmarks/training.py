"""Whole training steps inside Trainer.fit, beside stock ddp: python benchmarks/training.py [wide deep ...]

Two ranks of one thread: on two GPUs with NCCL if there are any, and otherwise on the CPU.
"""

import argparse
import inspect
import statistics
from functools import partial
from itertools import product
from pathlib import Path

import torch
from fitting import Contender, check_weights, fused_adamw, peak_mib, race
from harness import describe_machine, on_ranks, print_header, print_row
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_ddpx import DDPXStrategy

BACKEND = "nccl" if torch.cuda.device_count() > 1 else "gloo"


def wide(layers: int = 6) -> nn.Module:
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(2048, 2048), nn.GELU())))


def deep() -> nn.Module:
    return nn.Sequential(*(part for _ in range(50) for part in (nn.Linear(64, 64), nn.LayerNorm(64))))


def tiny() -> nn.Module:
    return nn.Linear(4, 4)


def transformer() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)))


# The network, its batch's shape, and the steps that are timed in a round.
WORKLOADS = {
    "wide": (wide, (32, 2048), 8),
    "deep": (deep, (32, 64), 60),
    "transformer": (transformer, (16, 64, 256), 5),
    "tiny": (tiny, (1, 4), 500),  # its distance from the floor is what a step's messages and bookkeeping cost
}


def zero(network: nn.Module) -> torch.optim.Optimizer:
    return ZeroRedundancyOptimizer(network.parameters(), torch.optim.AdamW, fused=True)


def tuned(bucket_mb: float, batches_copies: bool = False) -> DDPStrategy:
    more = {"batched_grad_copy": True} if batches_copies else {}
    return DDPStrategy(gradient_as_bucket_view=True, static_graph=True, bucket_cap_mb=bucket_mb, **more)


def tunings(*bucket_sizes: float) -> list[tuple[float, bool]]:
    """The arguments of `tuned` that are tried."""
    can_batch = "batched_grad_copy" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    return list(product(bucket_sizes, (False, True) if can_batch else (False,)))


def describe_tuning(bucket_mb: float, batches_copies: bool) -> str:
    return f"{bucket_mb:g} MiB buckets" + (", batched_grad_copy" if batches_copies else "")


def contenders_for(workload: str, tuning: tuple[float, bool]) -> dict[str, Contender]:
    network, shape, _ = WORKLOADS[workload]
    of = partial(Contender, network, partial(torch.randn, shape))
    return {
        "ddp": of(fused_adamw, DDPStrategy),
        "ddp, tuned": of(fused_adamw, partial(tuned, *tuning)),
        "ddp, tuned, our malloc setting": of(fused_adamw, partial(tuned, *tuning), keeps_heap=True),
        "ddp, tuned, ZeRO": of(zero, partial(tuned, *tuning)),
        "ddpx": of(fused_adamw, DDPXStrategy),
        "ddpx, sharded": of(fused_adamw, partial(DDPXStrategy, shard_optimizer=True)),
        "ddpx, gloo": of(fused_adamw, partial(DDPXStrategy, backend="gloo")),
        "no communication": of(fused_adamw, None, keeps_heap=True),
    }


def compare(workload: str, rounds: int) -> dict[str, float]:
    steps, run = WORKLOADS[workload][2], partial(on_ranks, 2, backend=BACKEND)
    tried = {tuning: contenders_for(workload, tuning)["ddp, tuned"] for tuning in tunings(1, 5, 25, 100)}
    by_tuning = run(race, tried, steps, 2)[0]
    contenders = contenders_for(workload, tuning := min(by_tuning, key=by_tuning.get))
    run(check_weights, contenders)
    seconds = run(race, contenders, steps, rounds)[0]
    best = min(value for name, value in seconds.items() if name.split(",")[0] == "ddp")
    title = f"{workload} (tuned: {describe_tuning(*tuning)})"
    print_header(title, "step", "over the best stock", "peak memory", "optimizer state")
    for name, contender in contenders.items():
        peak, state = map(statistics.mean, zip(*run(peak_mib, contender), strict=True))
        print_row(
            name, f"{seconds[name] * 1e3:.4g} ms", f"{best / seconds[name]:.2f}x", f"{peak:.0f} MiB", f"{state:.1f} MiB"
        )
    return {name: best / value for name, value in seconds.items()}


def chart(speeds: dict[str, dict[str, float]]) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(speeds), figsize=(9, 2.8), sharey=True, sharex=True, layout="constrained")
    for axis, (workload, row) in zip(axes, speeds.items(), strict=True):
        colours = [
            "tab:orange" if name.startswith("ddpx") else "tab:blue" if "ddp" in name else "silver" for name in row
        ]
        axis.bar_label(axis.barh(list(row), list(row.values()), color=colours), fmt="%.2f", padding=2)
        axis.set(title=workload, xlim=(0, 1.3 * max(max(one.values()) for one in speeds.values())))
    figure.supxlabel("speed over the best stock contender", fontsize="medium")
    axes[0].invert_yaxis()
    figure.savefig(Path(__file__).parent.parent / "docs" / "training.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", action="store_true", help="write docs/training.png, with matplotlib")
    options = parser.parse_args()
    print(torch.cuda.get_device_name() if BACKEND == "nccl" else describe_machine())
    speeds = {workload: compare(workload, options.rounds) for workload in options.workloads or WORKLOADS}
    if options.chart:
        chart({workload: row for workload, row in speeds.items() if workload != "tiny"})
