"""Differentiable sums over the negatives in `rows @ columns.T`, at the memory of one tile.

Rows, columns, results and gradients are float32 or float64. A loss takes its positives from `precision.dot`.
"""

from torch import Tensor

from lightning_ddpx.contrastive import cpu_kernels, gpu_kernels
from lightning_ddpx.contrastive.precision import Precision
from lightning_ddpx.contrastive.tiles import Ids


def log_sum_exp(
    rows: Tensor, columns: Tensor, ids: Ids | None, bound: Tensor | float, precision: Precision
) -> tuple[Tensor, Tensor]:
    """For each row and for each column, log(sum(exp(entry))) over its negatives, or `nothing(dtype)` if it has none.

    No entry exceeds `bound` in size. The loss must rise with all of these sums, or fall with all: on a GPU, incoming
    gradients of both signs give NaN.
    """
    if rows.is_cpu:
        return cpu_kernels.LogSumExp.apply(rows, columns, ids, float(bound))
    return gpu_kernels.LogSumExp.apply(rows, columns, ids, precision, True, None)


def log_sum_exp_by_row(
    rows: Tensor,
    columns: Tensor,
    ids: Ids | None,
    bound: Tensor | float,
    precision: Precision,
    ceilings: Tensor | None = None,
) -> Tensor:
    """The first result of `log_sum_exp`, for which a GPU needs fewer passes. It skips entries above a row's ceiling."""
    if rows.is_cpu and ceilings is None:
        return log_sum_exp(rows, columns, ids, bound, precision)[0]
    return gpu_kernels.LogSumExp.apply(rows, columns, ids, precision, False, ceilings)[0]


def softplus_sum(rows: Tensor, columns: Tensor, ids: Ids, bias: Tensor, precision: Precision) -> Tensor:
    """The sum of log(1 + exp(entry + bias)) over all negatives."""
    if rows.is_cpu:
        return cpu_kernels.SoftplusSum.apply(rows, columns, ids, bias)
    return gpu_kernels.SoftplusSum.apply(rows, columns, ids, bias, precision)
