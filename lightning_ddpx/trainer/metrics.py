"""Makes torchmetrics metrics right when ranks see different numbers of batches, or none."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.objects import dumps
from lightning_ddpx.comm.team import Team

_CALL, _STATES = "computing a torchmetrics metric", "sharing a metric's state"


class _StateSync:
    """Takes the place of a metric's own sync, which needs as many tensors, of one rank and dtype, everywhere.

    It holds no team, so the module can still be copied.
    """

    def __init__(self, metric: Metric, name: str) -> None:
        self.metric, self.name = metric, name
        self.announced = False

    def __call__(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        metric, team = self.metric, find_team()
        if team is None or process_group is not None:
            type(metric)._sync_dist(metric, dist_sync_fn, process_group)
            return
        batch_only = metric._enable_grad  # inside forward, with dist_sync_on_step
        if not self.announced:
            team.exchange(_CALL, (self.name, batch_only), self.name)
        state = None if batch_only and team.is_filler else dumps((metric.update_called, metric.metric_state))
        states = [pickle.loads(state) for state in team.exchange(_STATES, state) if state is not None]
        # A rank without updates would drag a mean toward its initial value, and may have other shapes.
        states = [state for updated, state in states if updated] or [state for _, state in states]
        for name, reduce in metric._reductions.items() if states else ():
            device = default.device if isinstance(default := metric._defaults[name], Tensor) else metric.device
            parts = apply_to_collection([state[name] for state in states], Tensor, Tensor.to, device)
            setattr(metric, name, _reduce(parts, reduce))


@contextlib.contextmanager
def syncing_metrics(module: nn.Module, team: Team) -> Iterator[None]:
    syncs = {
        name: _StateSync(metric, name)
        for name, metric in module.named_modules()
        if isinstance(metric, Metric)
        and type(metric)._sync_dist is Metric._sync_dist
        and metric.dist_sync_fn is None
        and metric.process_group is None
    }

    def stand_in(team: Team, facts: list[Any]) -> None:
        name, batch_only = next(filter(None, facts))
        if batch_only or name not in syncs:
            team.exchange(_STATES)
            return
        sync = syncs[name]  # what this rank saw in earlier steps still counts
        sync.announced, sync.metric._computed = True, None
        try:
            sync.metric.compute()
        finally:
            sync.announced = False

    Team.stand_ins[_CALL] = stand_in
    for sync in syncs.values():
        vars(sync.metric)["_sync_dist"] = sync
    try:
        yield
    finally:
        del Team.stand_ins[_CALL]
        for sync in syncs.values():
            vars(sync.metric).pop("_sync_dist", None)


@contextlib.contextmanager
def keeping_metrics(module: nn.Module) -> Iterator[None]:
    """Undo the updates that are made in here."""
    metrics = [metric for metric in module.modules() if isinstance(metric, Metric)]
    saved = [
        (metric, metric._update_count, {key: _copy(one) for key, one in metric.metric_state.items()})
        for metric in metrics
    ]
    yield
    for metric, count, state in saved:
        if metric._update_count <= count:  # untouched, or reset on purpose
            continue
        metric._update_count = count
        for name, value in state.items():
            setattr(metric, name, value)


def _copy(state: Any) -> Any:
    return state.clone() if isinstance(state, Tensor) else list(state)


def _reduce(parts: list[Any], reduce: Any) -> Any:
    if all(isinstance(part, Tensor) for part in parts):
        values = torch.stack(parts) if len({part.shape for part in parts}) == 1 else parts
    else:
        values = [item for part in parts for item in (part if isinstance(part, list) else [part])]
    return values if reduce is None or not len(values) else reduce(values)
