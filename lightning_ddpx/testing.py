"""Checks that a module's gradients on several ranks are those of one process."""

import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddpx.data.rows import count_rows, slice_rows
from lightning_ddpx.dependencies import require

require(__name__, "cloudpickle")

from lightning_ddpx.trainer.trial import Gradients, gradients_of  # noqa: E402

__all__ = ["assert_matches_single_process"]

_TEACH = "Pass split= to say how to split it."


def assert_matches_single_process(
    build: Callable[[], nn.Module],
    batch: Any,
    *,
    world_size: int = 2,
    split: Callable[[Any, int], Sequence[Any]] | None = None,
    dtype: torch.dtype = torch.float64,
    tolerance: float | None = None,
    timeout: float = 60,
) -> None:
    """Take one training step on `batch` in one CPU process and on `world_size`, and compare every gradient.

    Dropout is switched off and batch norm is synchronised, since both differ between ranks by design. It warns if the
    step is right only as long as no rank has run out of batches.

    Args:
        build: Makes a LightningModule, or a plain module whose `forward(batch)` returns the loss.
        batch: The global batch.
        split: `split(batch, world_size)` returns each rank's part. By default rows are dealt in order, evenly.
        dtype: Floating-point parameters and inputs are converted to it. float64 tells rounding from faults best.
        tolerance: The largest difference allowed, relative to the gradient's size.
        timeout: Seconds that a rank waits for another.

    Raises:
        AssertionError: Lists each parameter whose gradient differs, with the ratio and the likely cause.
    """
    if type(world_size) is not int or world_size < 2:
        raise ValueError(f"world_size must be an integer of at least 2, not {world_size!r}.")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float64 or torch.float32, not {dtype}.")
    if isinstance(build, nn.Module) or not callable(build):
        raise TypeError(f"build must be a function or class that makes the module, not a {type(build).__name__}.")
    parts = list((split or _deal)(batch, world_size))
    if len(parts) != world_size:
        raise ValueError(f"split returned {len(parts)} parts for {world_size} ranks.")
    want, got, with_dry_rank = gradients_of(build, [[batch], parts, [*parts, None]], dtype, timeout)
    if isinstance(want, str) or isinstance(got, str):
        raise RuntimeError(f"The training step failed.\n{got}")
    if all(gradient is None for gradient in want.values()):
        raise AssertionError("No parameter got a gradient in one process, so there is nothing to compare.")
    tolerance = (1e-8 if dtype == torch.float64 else 1e-3) if tolerance is None else tolerance
    if lines := _compare(got, want, world_size, tolerance):
        sizes = {count_rows(part, _TEACH) for part in parts} if split is None else {0}
        if len(sizes) > 1:
            lines.append(
                f"The ranks held {sorted(sizes)} rows, and weigh the same: a mean over local rows is then off."
            )
        raise AssertionError("\n".join([f"The gradients on {world_size} ranks are not those of one process.", *lines]))
    if isinstance(with_dry_rank, str) or _compare(with_dry_rank, want, world_size, tolerance):
        warnings.warn(
            "The gradients are right while every rank has a batch. But once one has none, as can happen at the end of "
            f"an epoch, {'the step fails' if isinstance(with_dry_rank, str) else 'they are wrong'}. Use our "
            "collectives and local_rows, and not the rank or the number of ranks, or set drop_last=True.",
            stacklevel=2,
        )


def _deal(batch: Any, world_size: int) -> list[Any]:
    rows = count_rows(batch, _TEACH)
    ends = [-(-rows * rank // world_size) for rank in range(world_size + 1)]
    return [slice_rows(batch, slice(start, end)) for start, end in pairwise(ends)]


def _compare(got: Gradients, want: Gradients, world_size: int, tolerance: float) -> list[str]:
    # A gradient that is zero in theory is rounding noise in practice, and is measured against the largest.
    largest = max(one.norm().item() for one in want.values() if one is not None)
    lines = []
    for name, expected in want.items():
        found = got.get(name)
        if expected is None and found is None:
            continue
        if found is None or expected is None:
            lines.append(
                f"  {name} has no gradient " + ("in one process." if found is not None else "on several ranks.")
            )
            continue
        if not expected.isfinite().all():
            lines.append(f"  {name} has a gradient that is not finite in one process.")
        elif not (found - expected).norm() <= tolerance * max(expected.norm().item(), 1e-3 * largest):
            lines.append(f"  {name} {_explain(found.flatten(), expected.flatten(), world_size)}")
    return lines


def _explain(found: Tensor, expected: Tensor, world_size: int) -> str:
    ratio = (torch.vdot(expected, found).real / expected.norm().square()).item()
    off_line = ((found - ratio * expected).norm() / found.norm().clamp(min=1e-300)).item()
    if not off_line < 1e-3:
        return (
            f"is {ratio:.3f} of the one-process gradient along it, and {off_line:.0%} of it points elsewhere: is a "
            "statistic or a negative taken from this rank's rows alone, or sent without its gradient?"
        )
    hint = "is the loss scaled by the number of ranks or of local rows?"
    if abs(ratio * world_size - 1) < 1e-3:
        hint = (
            "does a gather drop other ranks' gradients? A raw torch.distributed call, such as all_reduce, does too. "
            "Use all_gather_with_grad and all_reduce_with_grad."
        )
    return f"is {ratio:.3f} of the one-process gradient: {hint}"
