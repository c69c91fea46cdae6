"""Makes torchmetrics metrics right when ranks see different numbers of batches, or none."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.objects import dumps
from lightning_ddpx.comm.team import Team

_CALL, _STATES = "computing a torchmetrics metric", "sharing a metric's state"
_LONGEST_SEARCHED = 1000  # longer lists and dicts hold outputs, and not metrics


class _StateSync:
    """Takes the place of a metric's own sync, which needs as many tensors, of one rank and dtype, everywhere.

    It holds no team, so the module can still be copied.
    """

    def __init__(self, metric: Metric, name: str) -> None:
        self.metric, self.name = metric, name
        self.announced = False
        self.before_filler: tuple[bool, dict[str, Any]] | None = None

    def __call__(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        metric, team = self.metric, find_team()
        if team is None or process_group is not None:
            type(metric)._sync_dist(metric, dist_sync_fn, process_group)
            return
        batch_only = metric._enable_grad  # inside forward, with dist_sync_on_step
        if not self.announced:
            team.exchange(_CALL, (self.name, batch_only), self.name)
        state = None if batch_only and team.is_filler else dumps(self._state())
        states = [pickle.loads(state) for state in team.exchange(_STATES, state) if state is not None]
        # A rank without updates would drag a mean toward its initial value, and may have other shapes.
        states = [state for updated, state in states if updated] or [state for _, state in states]
        for name, reduce in metric._reductions.items() if states else ():
            device = default.device if isinstance(default := metric._defaults[name], Tensor) else metric.device
            parts = apply_to_collection([state[name] for state in states], Tensor, Tensor.to, device)
            setattr(metric, name, _reduce(parts, reduce))

    def _state(self) -> tuple[bool, dict[str, Any]]:
        updated = self.metric.update_called
        return self.before_filler if updated and self.before_filler else (updated, self.metric.metric_state)


class Metrics:
    """Those of a Trainer's module and callbacks, for the length of a run."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._syncs: dict[str, _StateSync] = {}
        Team.stand_ins[_CALL] = self._stand_in

    def discover(self) -> None:
        """Again as each stage starts, since hooks may make metrics."""
        self._release()
        for name, metric in self._find().items():
            if type(metric)._sync_dist is Metric._sync_dist and metric.dist_sync_fn is metric.process_group is None:
                self._syncs[name] = vars(metric)["_sync_dist"] = _StateSync(metric, name)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Undo the updates that are made in here, and keep them out of syncs meanwhile."""
        saved = {
            name: (metric, metric._update_count, {key: _copy(one) for key, one in metric.metric_state.items()})
            for name, metric in self._find().items()
        }
        syncs = {name: sync for name, sync in self._syncs.items() if name in saved}
        for name, sync in syncs.items():
            sync.before_filler = saved[name][1] > 0, saved[name][2]
        yield
        for sync in syncs.values():
            sync.before_filler = None
        for metric, count, state in saved.values():
            if metric._update_count <= count:  # untouched, or reset on purpose
                continue
            metric._update_count = count
            if not isinstance(vars(metric).get("_sync_dist"), _StateSync) or not metric.sync_on_compute:
                metric._computed = None  # a synced result is right, and is cached on the other ranks too
            for name, value in state.items():
                setattr(metric, name, value)

    def close(self) -> None:
        del Team.stand_ins[_CALL]
        self._release()

    def _release(self) -> None:
        while self._syncs:
            vars(self._syncs.popitem()[1].metric).pop("_sync_dist", None)

    def _find(self) -> dict[str, Metric]:
        module = self._trainer.lightning_module
        found: dict[int, tuple[str, Metric]] = {}
        owners = [("", module), *((type(one).__name__, one) for one in self._trainer.callbacks)]  # type: ignore[attr-defined]
        holders: list[tuple[str, nn.Module]] = [("", module)]
        for number, (owner, one) in enumerate(owners):
            twins = sum(other == owner for other, _ in owners[:number])
            holders += _modules_in(vars(one), f"{owner}[{twins}]", depth=3)
        for prefix, holder in holders:
            for name, part in holder.named_modules(prefix=prefix):
                if isinstance(part, Metric):
                    found.setdefault(id(part), (name, part))
        return dict(found.values())

    def _stand_in(self, team: Team, facts: list[Any]) -> None:
        name, batch_only = next(filter(None, facts))
        if batch_only or name not in self._syncs:
            team.exchange(_STATES)
            return
        sync = self._syncs[name]  # what this rank saw in earlier steps still counts
        sync.announced, sync.metric._computed = True, None
        try:
            sync.metric.compute()
        finally:
            sync.announced = False


def _modules_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield path, value
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _LONGEST_SEARCHED:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _modules_in(item, f"{path}.{key}", depth - 1)


def _copy(state: Any) -> Any:
    return state.clone() if isinstance(state, Tensor) else list(state)


def _reduce(parts: list[Any], reduce: Any) -> Any:
    if all(isinstance(part, Tensor) for part in parts):
        values = torch.stack(parts) if len({part.shape for part in parts}) == 1 else parts
    else:
        values = [item for part in parts for item in (part if isinstance(part, list) else [part])]
    return values if reduce is None or not len(values) else reduce(values)
