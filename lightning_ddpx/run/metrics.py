"""Makes torchmetrics metrics right when ranks see different numbers of batches, or none."""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_ddpx import _torchmetrics
from lightning_ddpx.comm.calls import Answers, Call, Filler, Idle, StandIn
from lightning_ddpx.comm.foreign import unwatched
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.objects import dumps, gather_bytes
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run.metric_search import MetricSearch
from lightning_ddpx.run.patches import assigned


def _tell_the_metrics(team: Team, answers: Answers[bool]) -> None:
    team.world.listener(_COMPUTE)(team, answers)


# Its detail is the metric's name, and its facts say whether only this batch is scored.
_COMPUTE: Call[bool] = Call("computing a torchmetrics metric", filler=Filler.COUNTS, idle=StandIn(_tell_the_metrics))
_STATE: Call[int] = Call("sharing a metric's state", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_BATCH_STATE: Call[int] = Call("sharing a metric's state for a batch", filler=Filler.LEFT_OUT, idle=Idle.MUST_CALL)
_IS_GATHER: Call[bool] = Call("trying a dist_sync_fn", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class StateSync:
    """Takes the place of a metric's own sync, which needs as many tensors, of one rank and dtype, everywhere.

    It holds no team, so the module can still be copied. Pickles hold its attributes.
    """

    def __init__(self, metric: Metric, name: str) -> None:
        self.metric, self.name = metric, name
        self.announced = False  # by another rank, for which this one stands in
        self.before_filler: tuple[bool, dict[str, Any]] | None = None  # whether it had been updated, and its state

    def __call__(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        metric = self.metric
        group = process_group or metric.process_group
        team = find_team(group)
        if team.size == 1 and group is None:
            _torchmetrics.sync_as_usual(metric, dist_sync_fn, process_group)
            return
        batch_only = _torchmetrics.is_in_forward(metric)  # with dist_sync_on_step
        if not self.announced:
            team.exchange(_COMPUTE, batch_only, self.name)
        pickles = gather_bytes(team, _BATCH_STATE if batch_only else _STATE, dumps(self._state()))
        ranks = list(pickles) if batch_only else self._ranks_gathered_by(dist_sync_fn, team, group)
        if ranks is None:
            _torchmetrics.sync_as_usual(metric, dist_sync_fn, process_group)
            return

        everyones = [pickle.loads(pickles[rank]) for rank in ranks if pickles[rank]]
        # A rank without updates would drag a mean toward its initial value, and may have other shapes.
        states = [state for is_updated, state in everyones if is_updated] or [state for _, state in everyones]
        if _torchmetrics.has_users_sync(metric):
            _torchmetrics.sync_on_top_of(partial(self._join, states), metric, dist_sync_fn, process_group)
        else:
            self._join(states)

    def _ranks_gathered_by(self, dist_sync_fn: Any, team: Team, group: Any) -> list[int] | None:
        """Ranks may hold different numbers of tensors, so the function is tried on one. None if it is no gather."""
        if dist_sync_fn in (None, gather_all_tensors):
            return list(range(team.size))
        marks = [2.0 * rank + 0.5 for rank in range(team.size)]
        with unwatched():
            parts = dist_sync_fn(torch.tensor([marks[team.rank]], device=self.metric.device), group=group)
        found = [part.item() if isinstance(part, Tensor) and part.numel() == 1 else None for part in parts]
        is_gather = len(set(found)) == len(found) and marks[team.rank] in found and set(found) <= set(marks)
        if not all(team.exchange(_IS_GATHER, is_gather).values()):
            return None
        return [marks.index(mark) for mark in found if mark is not None]

    def _join(self, states: list[dict[str, Any]]) -> None:
        metric = self.metric
        for name, reduce in _torchmetrics.reductions(metric).items() if states else ():
            device = _torchmetrics.device_of_state(metric, name)
            parts = apply_to_collection([state[name] for state in states], Tensor, Tensor.to, device)
            if _torchmetrics.has_own_sync(metric) and reduce is None and all(isinstance(one, list) for one in parts):
                # In torchmetrics' order, which such a sync counts on. With an entry for each sample it is the data's.
                items = [part[place] for place in range(max(map(len, parts))) for part in parts if place < len(part)]
                if _torchmetrics.has_users_sync(metric) and not all(isinstance(item, Tensor) for item in items):
                    continue  # torchmetrics leaves these to that sync
                parts = [items]
            setattr(metric, name, _reduce(parts, reduce))

    def _state(self) -> tuple[bool, dict[str, Any]]:
        if self.metric.update_called and self.before_filler is not None:
            return self.before_filler
        return self.metric.update_called, self.metric.metric_state


class _Saved(NamedTuple):
    metric: Metric
    updates: int
    state: dict[str, Any]


class Metrics:
    """Those that `owners` hold, for the length of a run."""

    def __init__(self, team: Team, owners: Callable[[], Sequence[object]]) -> None:
        self._team = team
        self._search = MetricSearch(owners)
        self._syncs: dict[str, StateSync] = {}
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with self._team.listening(_COMPUTE, self._stand_in), self._undo:
            yield

    def take_over_syncs(self) -> None:
        """Again as each stage starts, since hooks may make metrics."""
        self._undo.close()
        self._syncs = {}
        if self._team.size == 1:
            return
        for name, metric in self._search.find().items():
            if not isinstance(metric, CompositionalMetric):  # it has no state, and its parts are found themselves
                self._syncs[name] = StateSync(metric, name)
                self._undo.enter_context(assigned(metric, _torchmetrics.SYNC_METHOD, self._syncs[name]))
        self._search.forget()

    def stop_watching(self) -> None:
        """This rank is a filler no longer."""
        self._search.forget()

    @contextlib.contextmanager
    def undoing_updates(self) -> Iterator[None]:
        """For a filler. Its updates are kept out of syncs meanwhile."""
        saved = {id(metric): _save(metric) for metric in self._search.find().values()}
        syncs = {id(sync.metric): sync for sync in self._syncs.values() if id(sync.metric) in saved}
        for key, sync in syncs.items():
            sync.before_filler = saved[key].updates > 0, saved[key].state
        try:
            yield
        finally:
            for sync in syncs.values():
                sync.before_filler = None
            for key, one in saved.items():
                _restore(one, is_synced=key in syncs and one.metric.sync_on_compute)
            for metric in self._search.find().values():
                if id(metric) not in saved and metric.update_called:  # made in this very step
                    metric.reset()

    def _stand_in(self, team: Team, answers: Answers[bool]) -> None:
        batch_only, sync = answers.first, self._syncs.get(str(answers.detail))
        if batch_only or sync is None:
            gather_bytes(team, _BATCH_STATE if batch_only else _STATE, b"")
            return
        _torchmetrics.forget_result(sync.metric)
        with assigned(sync, "announced", True):
            sync.metric.compute()  # what this rank saw in earlier steps still counts


@contextlib.contextmanager
def keeping_states(metrics: Iterable[Metric]) -> Iterator[None]:
    """Undo the updates that happen in here."""
    saved = [_save(metric) for metric in metrics]
    try:
        yield
    finally:
        for one in saved:
            _restore(one, is_synced=False)


def _save(metric: Metric) -> _Saved:
    state = {name: one.clone() if isinstance(one, Tensor) else list(one) for name, one in metric.metric_state.items()}
    return _Saved(metric, metric.update_count, state)


def _restore(saved: _Saved, is_synced: bool) -> None:
    metric = saved.metric
    if metric.update_count <= saved.updates:  # untouched, or reset on purpose
        return
    _torchmetrics.set_update_count(metric, saved.updates)
    if not is_synced:  # a synced result is right, and is cached on the other ranks too
        _torchmetrics.forget_result(metric)
    for name, value in saved.state.items():
        setattr(metric, name, value)


def _reduce(parts: list[Any], reduce: Any) -> Any:
    if all(isinstance(part, Tensor) for part in parts):
        values = torch.stack(parts) if len({part.shape for part in parts}) == 1 else parts
    else:
        values = [item for part in parts for item in (part if isinstance(part, list) else [part])]
    return values if reduce is None or not len(values) else reduce(values)
