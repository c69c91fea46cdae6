"""A callback that shows where the time of a training step goes."""

import contextlib
import time
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import ALONE, find_team
from lightning_ddpx.comm.team import Team
from lightning_ddpx.trainer.private import pins
from lightning_ddpx.trainer.private.checking import check_lightning
from lightning_ddpx.trainer.private.mixups import explain_mixups
from lightning_ddpx.trainer.private.training import watching_fetches
from lightning_ddpx.trainer.strategy import StrategyHooks

if TYPE_CHECKING:
    _Callback = Callback
else:
    _Callback = object

_SUMMARY: Call[dict[str, float]] = Call("StepProfiler's summary", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_KEYS = ("data_ms", "compute_ms", "sync_ms", "wait_ms", "sent_bytes")
_NOTABLE = 0.2  # of a step


class ProfilerHooks(_Callback):
    """Logs `profile/data_ms`, `compute_ms`, `sync_ms`, `wait_ms` and `sent_bytes` for each training step.

    When training ends it prints each rank's means, which rank is the slowest, and what holds the run back. These stay
    in `means` and `verdict`. On a GPU it makes the host wait around each transfer, which slows the run a little.
    """

    def __init__(self) -> None:
        check_lightning(self, pins.PROFILER)
        explain_mixups()
        self.means: list[dict[str, float]] = []
        self.verdict = ""
        self._totals: Counter[str] = Counter()
        self._steps = 0
        self._start = (0.0, 0.0, 0.0, 0)
        self._loading = 0.0
        self._paused = False
        self._undo = contextlib.ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1 and not isinstance(trainer.strategy, StrategyHooks):
            raise ValueError(f"StepProfiler cannot see what {type(trainer.strategy).__name__} sends. It needs ddpx.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._totals, self._steps = Counter(), 0
        before, after = partial(self._add_loading, trainer, -1), partial(self._add_loading, trainer, 1)
        self._undo.enter_context(watching_fetches(trainer, before, after))
        if pl_module.device.type == "cuda":
            self._undo.enter_context(_team(trainer).meter.settling(lambda: torch.cuda.current_stream().synchronize()))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start, self._loading, self._paused = _read(trainer), 0.0, False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._paused = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._paused:  # of the time since the last step, only the loading belongs to this one
            own, *others = _read(trainer)
            self._start, self._paused = (own - self._loading, *others), False  # type: ignore[assignment]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        end = _read(trainer)
        own, syncing, waiting, sent = (after - before for before, after in zip(self._start, end, strict=True))
        data, self._loading = self._loading, 0.0
        step = dict(zip(_KEYS, (1e3 * data, 1e3 * (own - data), 1e3 * syncing, 1e3 * waiting, sent), strict=True))
        self._totals.update(step)
        self._steps += 1
        pl_module.log_dict({f"profile/{key}": float(value) for key, value in step.items()}, on_epoch=False)
        self._start = _read(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()
        mine = {key: self._totals[key] / max(self._steps, 1) for key in _KEYS}
        self.means = _team(trainer).exchange(_SUMMARY, mine).values()
        if self._steps:
            self.verdict = _judge(self.means)
            rank_zero_info(f"{_table(self.means)}\n{self.verdict}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._undo.close()

    def _add_loading(self, trainer: Trainer, sign: int) -> None:
        self._loading += sign * _read(trainer)[0]


class StepProfiler(ProfilerHooks, Callback):
    __doc__ = ProfilerHooks.__doc__


def _team(trainer: Trainer) -> Team:
    return find_team() if trainer.world_size > 1 else ALONE


def _read(trainer: Trainer) -> tuple[float, float, float, int]:
    """Running totals: the seconds of this rank's own work, of syncing and of waiting, and the bytes sent."""
    if trainer.strategy.root_device.type == "cuda":
        torch.cuda.synchronize()
    meter = _team(trainer).meter
    own = time.perf_counter() - meter.syncing_seconds - meter.waiting_seconds
    return own, meter.syncing_seconds, meter.waiting_seconds, meter.sent_bytes


def _table(means: list[dict[str, float]]) -> str:
    rows = [["rank", *_KEYS]]
    rows += [
        [str(rank), *(f"{one[key]:.{0 if key == 'sent_bytes' else 2}f}" for key in _KEYS)]
        for rank, one in enumerate(means)
    ]
    return "\n".join(["The mean training step:", *("".join(cell.rjust(12) for cell in row) for row in rows)])


def _judge(means: list[dict[str, float]]) -> str:
    rank = max(range(len(means)), key=lambda rank: means[rank]["data_ms"] + means[rank]["compute_ms"])
    slowest = means[rank]
    step = sum(slowest[key] for key in _KEYS[:4])
    data, compute, sync, wait = (slowest[key] / step for key in _KEYS[:4])
    share, cause = max(
        (data, "Data loading holds the run back."),
        (sync, "Communication holds the run back."),
        (wait, "Even it waits for the others, so steps of uneven length hold the run back."),
    )
    return (
        f"Of {len(means)}, rank {rank} is the slowest. It spends {data:.0%} of a step on loading, {compute:.0%} on "
        f"computing, {sync:.0%} on syncing and {wait:.0%} on waiting. "
        + (cause if share >= _NOTABLE else "Neither data loading nor communication holds the run back.")
    )
