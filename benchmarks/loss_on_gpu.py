"""The losses' bytes a logit and errors on CUDA, beside open_clip's dense form. Without a GPU it uses the simulator.

python -m benchmarks.loss_on_gpu
"""

import itertools

import torch

from benchmarks.harness import print_header, print_row
from lightning_ddpx import ClipLoss, InfoNCELoss, NTXentLoss, SigLipLoss
from tests.contrastive.beside_dense import CASES, batch_of, bytes_a_logit, dense, errors, ours
from tests.ranks import Ranks


class InfoNCE(InfoNCELoss):
    """With a learned temperature, as the others have."""

    def __init__(self, temperature: float = 0.05) -> None:
        super().__init__(temperature, learn_temperature=True)


LOSSES = ClipLoss, InfoNCE, NTXentLoss, SigLipLoss


def traffic() -> None:
    print_header("loss", "groups", "width", "autocast, ours", "autocast, dense", "float32, ours", "float32, dense")
    for kind, grouped, width in itertools.product(LOSSES, (False, True), (32, 512, 1024)):
        cells = []
        for autocast, formula in itertools.product((torch.bfloat16, None), (ours, dense)):
            moved, looked_up = bytes_a_logit(formula, kind, autocast, grouped, width=width)
            cells.append(f"{moved + looked_up:.0f}" + (f" ({moved:.0f})" if looked_up else ""))
        print_row(kind.__name__, "yes" if grouped else "no", width, *cells)
    print("In brackets: without the matrices of which nll_loss reads one entry a row.", flush=True)


def accuracy() -> None:
    print_header("largest error under bfloat16 autocast", "value", "embeddings' gradient", "own parameters' gradient")
    for kind, formula in itertools.product(LOSSES, (ours, dense)):
        found = torch.stack(
            [
                errors(formula, kind, temperature, batch_of(kind, case, extras), torch.bfloat16)[:, 0]
                for case, temperature, extras in itertools.product(CASES, (0.01, 0.07, 1.0), (False, True))
            ]
        )
        print_row(f"{kind.__name__}, {formula.__name__}", *(f"{error:.1e}" for error in found.amax(0)))


if __name__ == "__main__":
    is_real = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if is_real else "simulated CUDA device", f"torch {torch.__version__}", sep=", ")
    worker = Ranks(1, "nccl", simulated=not is_real)
    worker.run(traffic)
    worker.run(accuracy)
    worker.stop()
