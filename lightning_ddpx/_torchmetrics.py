"""Every use of a private name of torchmetrics. tests/test_private_names.py pins each."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

SYNC_METHOD = "_sync_dist"  # replaces a metric's state by that of all ranks


def has_own_sync(metric: Metric) -> bool:
    return type(metric)._sync_dist is not Metric._sync_dist


def sync_as_usual(metric: Metric, dist_sync_fn: Any, process_group: Any) -> None:
    type(metric)._sync_dist(metric, dist_sync_fn, process_group)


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
