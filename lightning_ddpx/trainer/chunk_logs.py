"""Turns what `encode` logs for each chunk into what it would have logged for the whole batch."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torchmetrics import Metric

from lightning_ddpx.run.logs import name_of_reduction


class _Logged(NamedTuple):
    value: Any
    rows: int
    args: tuple[Any, ...]
    options: dict[str, Any]


class ChunkLogs:
    def __init__(self) -> None:
        self._calls: dict[tuple[str, int], list[_Logged]] = {}  # the nth time that each chunk logs a name

    def collector(self, rows: int) -> Callable[..., None]:
        """Takes the place of `self.log` for one chunk."""
        repeats: Counter[str] = Counter()

        def log(name: str, value: Any, *args: Any, **options: Any) -> None:
            repeats[name] += 1
            value = value.detach() if isinstance(value, torch.Tensor) else value
            given = options.get("batch_size")
            self._calls.setdefault((name, repeats[name]), []).append(
                _Logged(value, rows if given is None else given, args, options)
            )

        return log

    def write(self, log: Callable[..., None], is_training: bool) -> None:
        for (name, _), calls in self._calls.items():
            value, _, args, options = calls[0]
            if options.get("batch_size") is not None:
                options = options | {"batch_size": sum(call.rows for call in calls)}
            on_step = options.get("on_step")
            if len(calls) > 1 and not isinstance(value, Metric):
                value = _merge(calls, name_of_reduction(name, options.get("reduce_fx", "mean")))
            elif len(calls) > 1 and (is_training if on_step is None else on_step):
                rank_zero_warn(
                    f"With micro_batch_size, the metric {name!r} shows one chunk's value for each step. Update and log "
                    "it in compute_loss, or log it with on_step=False."
                )
            log(name, value, *args, **options)


def _merge(calls: list[_Logged], reduction: str) -> Any:
    values = [call.value for call in calls]
    if reduction == "mean":
        total = sum(call.rows for call in calls) or 1
        return sum(call.value * (call.rows / total) for call in calls if call.rows)
    if reduction == "sum":
        return sum(values)
    return getattr(torch.stack([torch.as_tensor(value).squeeze() for value in values]), reduction)()
