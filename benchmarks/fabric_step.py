"""Whole training steps in a Fabric loop, beside stock ddp: python benchmarks/fabric_step.py [wide deep ...]

The workloads are those of training.py, on two CPU ranks of one thread.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from fitting import fused_adamw
from harness import describe_machine, median_seconds, on_ranks, print_header, print_row
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch.utils.data import DataLoader
from training import WORKLOADS

import lightning_ddpx

CONTENDERS = {
    "ddp": DDPStrategy,
    "ddp, tuned": partial(DDPStrategy, gradient_as_bucket_view=True, static_graph=True),
    "ddpx": lightning_ddpx.fabric.DDPXStrategy,
}


def epoch_of(workload: str, make_strategy: Callable) -> tuple[Callable[[], None], torch.nn.Module]:
    network, shape, steps = WORKLOADS[workload]
    fabric = Fabric(strategy=make_strategy(), accelerator="cpu", devices=2)
    fabric.launch()
    torch.manual_seed(0)
    model = network()
    model, optimizer = fabric.setup(model, fused_adamw(model))
    loader = fabric.setup_dataloaders(DataLoader(torch.randn(2 * steps, *shape), batch_size=None))

    def epoch() -> None:
        torch.manual_seed(1)  # for dropout
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(model(batch).square().mean())
            optimizer.step()

    return epoch, model


def race(workload: str, rounds: int) -> dict[str, float]:
    epochs, models = zip(*(epoch_of(workload, strategy) for strategy in CONTENDERS.values()), strict=True)
    seconds = median_seconds(dict(zip(CONTENDERS, epochs, strict=True)), rounds)
    for model in models[1:]:
        torch.testing.assert_close(model.state_dict(), models[0].state_dict())
    return {name: value / WORKLOADS[workload][2] for name, value in seconds.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(describe_machine())
    print_header("workload", *CONTENDERS, "over the best stock")
    for workload in options.workloads or WORKLOADS:
        seconds = on_ranks(2, race, workload, options.rounds)[0]
        best = min(value for name, value in seconds.items() if name != "ddpx")
        print_row(workload, *(f"{1e3 * value:.3g} ms" for value in seconds.values()), f"{best / seconds['ddpx']:.2f}x")
