"""A large code table under a small transformer, inside Trainer.fit: python benchmarks/embedding.py"""

import statistics
from functools import partial

import torch
from fitting import Contender, check_weights, fused_adamw, peak_mib, race
from harness import describe_machine, on_ranks, print_header, print_row
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from training import describe_tuning, tuned, tunings

from lightning_ddpx import DDPXStrategy, DistEmbedding

ROWS, WIDTH, CHECKED_ROWS = 500_000, 128, 5000


def network(rows: int, sharded: bool, sparse: bool) -> nn.Module:
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(2)]
    if rows == CHECKED_ROWS and sharded:  # from the same first values as the plain table
        return nn.Sequential(DistEmbedding(nn.Embedding(rows, WIDTH).weight, sparse=sparse), *layers)
    table = DistEmbedding(shape=(rows, WIDTH), sparse=sparse) if sharded else nn.Embedding(rows, WIDTH, sparse=sparse)
    return nn.Sequential(table, *layers)


class SparseAndDense(torch.optim.SparseAdam):
    """SparseAdam for the table and fused AdamW for the rest, as the one optimizer that Lightning steps."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(list(model[0].parameters()))
        self.dense = fused_adamw(model[1:])

    def step(self, closure):
        super().step(closure)
        self.dense.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.dense.zero_grad(set_to_none)


def contender(strategy, sparse: bool, rows: int = ROWS) -> Contender:
    build = partial(network, rows, strategy is DDPXStrategy, sparse)
    return Contender(build, partial(torch.randint, rows, (32, 64)), SparseAndDense if sparse else fused_adamw, strategy)


if __name__ == "__main__":
    print(f"{describe_machine()}; two ranks of one thread")
    for is_sparse in (False, True):
        pair = {kind.__name__: contender(kind, is_sparse, CHECKED_ROWS) for kind in (DDPStrategy, DDPXStrategy)}
        on_ranks(2, check_weights, pair)
    dense = {
        "ddp": contender(DDPStrategy, False),
        **{f"ddp, tuned, {describe_tuning(*one)}": contender(partial(tuned, *one), False) for one in tunings(25, 1)},
        "DistEmbedding": contender(DDPXStrategy, False),
        "half the table, no communication": contender(None, False, ROWS // 2),
    }
    sparse = {
        "ddp": contender(DDPStrategy, True),
        "DistEmbedding": contender(DDPXStrategy, True),
        "DistEmbedding, ten times the rows": contender(DDPXStrategy, True, 10 * ROWS),
    }
    for title, contenders in (("dense, fused AdamW", dense), ("sparse, SparseAdam", sparse)):
        seconds = on_ranks(2, race, contenders, 8, 3)[0]
        best = min(value for name, value in seconds.items() if name.startswith("ddp"))
        print_header(title, "step", "over the best stock", "peak memory a rank")
        for name, one in contenders.items():
            peak = statistics.mean(peak for peak, _ in on_ranks(2, peak_mib, one))
            print_row(name, f"{seconds[name] * 1e3:.0f} ms", f"{best / seconds[name]:.2f}x", f"{peak:.0f} MiB")
