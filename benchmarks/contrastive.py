"""ClipLoss beside open_clip's, forward and backward, on two ranks of one thread.

pip install --no-deps open_clip_torch && pip install matplotlib
python benchmarks/contrastive.py [table] [largest] [plot]
"""

import argparse
import importlib.util
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import added_peak_mib, describe_machine, median_seconds, on_ranks, print_header, print_row, status_mib

from lightning_ddpx import ClipLoss

warnings.simplefilter("ignore", FutureWarning)  # open_clip's
RANKS = 2


def open_clip_loss():
    """Only its loss module is loaded, since the package imports torchvision."""
    if "open_clip" not in sys.modules:
        if (spec := importlib.util.find_spec("open_clip")) is None:
            raise SystemExit("Run: pip install --no-deps open_clip_torch")
        sys.modules["open_clip"] = importlib.util.module_from_spec(spec)
        for unused in ("torchvision", "torchvision.ops", "torchvision.ops.misc"):
            sys.modules[unused] = mock.Mock()
    loss = importlib.import_module("open_clip.loss").ClipLoss
    return loss(local_loss=True, gather_with_grad=True, cache_labels=True, rank=dist.get_rank(), world_size=RANKS)


def step_of(name: str, pairs: int, width: int, temperature: float = 0.07):
    generator = torch.Generator().manual_seed(dist.get_rank())
    a = torch.randn(pairs // RANKS, width, generator=generator)
    a, b = a.requires_grad_(), (a + 2 * torch.randn(a.shape, generator=generator)).detach().requires_grad_()
    ours = ClipLoss(temperature)
    theirs = open_clip_loss() if name == "open_clip" else None

    def step() -> torch.Tensor:
        a.grad = b.grad = None
        loss = ours(a, b) if theirs is None else theirs(F.normalize(a), F.normalize(b), ours.logit_scale.exp())
        loss.backward()
        return a.grad

    return step


def times(pairs: int, width: int, temperature: float = 0.07, rounds: int = 3) -> dict[str, float]:
    steps = {name: step_of(name, pairs, width, temperature) for name in ("open_clip", "ours")}
    theirs, ours = (step() for step in steps.values())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())
    square = torch.randn(2048, 2048)
    small = pairs <= 1024
    seconds = median_seconds(steps, rounds=9 if small else rounds, repeats=20 if small else 1)
    product = median_seconds({"product": lambda: square @ square}, rounds=5)["product"]
    return seconds | {"share": 4 * (pairs // RANKS) * pairs * width / seconds["ours"] / (2048**3 / product)}


def memory(name: str, pairs: int, width: int, temperature: float = 0.07) -> tuple[float, float, float]:
    step_of(name, 64, width)()  # connects the ranks and loads the libraries
    step, start = step_of(name, pairs, width, temperature), time.perf_counter()
    return added_peak_mib(step), status_mib("VmHWM"), time.perf_counter() - start


def compare(pairs: int, width: int, temperature: float = 0.07, rounds: int = 3) -> tuple[dict, dict]:
    names = ("open_clip", "ours")
    peaks = {name: max(on_ranks(RANKS, memory, name, pairs, width, temperature))[0] for name in names}
    return on_ranks(RANKS, times, pairs, width, temperature, rounds)[0], peaks


def table() -> None:
    print_header(
        "pairs x width", "temperature", "open_clip", "ours", "speed", "added peak memory", "share of product rate"
    )
    for pairs, width, temperature in ((16384, 128, 0.07), (16384, 128, 0.01), (8192, 512, 0.07), (256, 128, 0.07)):
        seconds, peaks = compare(pairs, width, temperature)
        print_row(
            f"{pairs:,} x {width}",
            temperature,
            f"{seconds['open_clip'] * 1e3:.4g} ms",
            f"{seconds['ours'] * 1e3:.4g} ms",
            f"{seconds['open_clip'] / seconds['ours']:.1f}x",
            f"{peaks['open_clip']:.0f} MiB against {peaks['ours']:.0f} MiB",
            f"{seconds['share']:.0%}",
        )


def largest() -> None:
    added, peak, seconds = max(on_ranks(RANKS, memory, "ours", 131072, 128))
    print(f"\n131,072 x 128: {seconds:.0f} s, {added:.0f} MiB added, {peak:.0f} MiB a rank in all")


def plot() -> None:
    import matplotlib.pyplot as plt

    sizes = [1024, 2048, 4096, 8192, 16384]
    results = [compare(pairs, 128, rounds=1) for pairs in sizes]
    figure, axes = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for side, (axis, label) in enumerate(
        zip(axes, ("forward and backward (s)", "added peak memory (MiB)"), strict=True)
    ):
        for name, shown in (("open_clip", "open_clip"), ("ours", "lightning_ddpx")):
            axis.loglog(sizes, [result[side][name] for result in results], "o-", label=shown)
        axis.set(xlabel="pairs of width 128, on two CPU ranks", ylabel=label)
        axis.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axis.set_xticks([], minor=True)
        axis.legend()
    figure.savefig(Path(__file__).parent.parent / "docs" / "contrastive.png", dpi=110)


if __name__ == "__main__":
    parts = {"table": table, "largest": largest, "plot": plot}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default="table", choices=parts)
    chosen = parser.parse_args().parts
    print(describe_machine())
    for part in [chosen] if isinstance(chosen, str) else chosen:
        parts[part]()
