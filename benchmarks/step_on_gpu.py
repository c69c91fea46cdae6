"""Training steps of one rank on one GPU, where nothing travels: python benchmarks/step_on_gpu.py

It shows what each strategy's own bookkeeping costs. For several GPUs, run training.py.
"""

import torch
from fitting import check_weights, race
from harness import on_ranks, print_header, print_row
from training import WORKLOADS, contenders_for

NAMES = "no communication", "ddp", "ddp, tuned", "ddpx"
STEPS, ROUNDS = 60, 5


def compare() -> None:
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", sep=", ")
    print_header("workload", "one device", *NAMES[1:])
    for workload in WORKLOADS:
        contenders = {name: contenders_for(workload, (25, False))[name] for name in NAMES}
        check_weights(contenders)
        print_row(workload, *(f"{seconds * 1e3:.3g} ms" for seconds in race(contenders, STEPS, ROUNDS).values()))


if __name__ == "__main__":
    if not torch.cuda.device_count():
        raise SystemExit("This benchmark needs a GPU.")
    on_ranks(1, compare, backend="nccl")
