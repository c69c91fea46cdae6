"""Every use of a private name of torchmetrics. tests/test_private_names.py pins each."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

SYNC_METHOD = "_sync_dist"  # replaces a metric's state by that of all ranks


def has_own_sync(metric: Metric) -> bool:
    return type(metric)._sync_dist is not Metric._sync_dist


def has_users_sync(metric: Metric) -> bool:
    """Those that torchmetrics itself adds, as for mAP, only gather the parts of the state that are not tensors."""
    return not type(metric)._sync_dist.__module__.startswith("torchmetrics.")


def assigned_sync(metric: Metric) -> Any:
    """The one that a run has set on this very object, or None."""
    return vars(metric).get(SYNC_METHOD)


def sync_as_usual(metric: Metric, dist_sync_fn: Any, process_group: Any) -> None:
    type(metric)._sync_dist(metric, dist_sync_fn, process_group)


def sync_on_top_of(base: Callable[[], None], metric: Metric, dist_sync_fn: Any, process_group: Any) -> None:
    """Run the metric's own sync, with `base` in the place of the one that it inherits."""
    plain = type(metric)
    below = type("Metric", (Metric,), {SYNC_METHOD: lambda *_, **__: base()})
    metric.__class__ = type(plain.__name__, (plain, below), {})
    try:
        sync_as_usual(metric, dist_sync_fn, process_group)
    finally:
        metric.__class__ = plain


def is_in_forward(metric: Metric) -> bool:
    """If so, its state is that of one batch."""
    return metric._enable_grad


def reductions(metric: Metric) -> Mapping[str, Any]:
    """For each part of the state, the function that joins the ranks' parts, or None."""
    return metric._reductions


def device_of_state(metric: Metric, name: str) -> torch.device:
    default = metric._defaults[name]
    return default.device if isinstance(default, Tensor) else metric.device


def set_update_count(metric: Metric, count: int) -> None:
    metric._update_count = count


def forget_result(metric: Metric) -> None:
    metric._computed = None
