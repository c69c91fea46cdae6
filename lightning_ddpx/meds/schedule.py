"""The learning-rate schedule for pre-training."""

import math
from functools import partial

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lightning_ddpx.meds.checks import check_fraction, check_integer


def warmup_cosine(optimizer: Optimizer, total_steps: int, warmup_fraction: float = 0.05) -> LambdaLR:
    """Rise linearly over the first `warmup_fraction` of the steps, then fall to zero along half a cosine."""
    check_integer("total_steps", total_steps, 1)
    check_fraction("warmup_fraction", warmup_fraction)
    return LambdaLR(optimizer, partial(_factor, warmup=int(warmup_fraction * total_steps), total=total_steps))


def _factor(step: int, warmup: int, total: int) -> float:
    if step < warmup:
        return (step + 1) / (warmup + 1)
    return (1 + math.cos(math.pi * min((step - warmup) / (total - warmup), 1))) / 2
