"""Checks that a fit keeps the ranks' replicas the same: first what would part them, and then the weights."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sync.comparing import check_identical, check_same_settings, checksums_of
from lightning_ddpx.sync.inventory import Inventory

_CHANGED: Call[bool] = Call("the end of the fit", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_IF_MEANT = "If they are meant to differ, set DDPXStrategy(check_replicas_every_n_steps=None)."
_LOOK_FOR = (
    "Look for code that changes this parameter, its gradient or the learning rate differently on each rank, or that "
    f"steps during backward. {_IF_MEANT}"
)


class Replicas:
    """All ranks call each method together.

    Args:
        interval: Gives the steps between two checks: 0 for only at the end, and None for never.
    """

    def __init__(self, team: Team, module: nn.Module, interval: Callable[[], int | None]) -> None:
        self._team, self._module = team, module
        self._current_interval, self._last_step = interval, 0

    @property
    def _interval(self) -> int | None:
        return self._current_interval() if self._team.size > 1 else None

    def check_optimizers(self, optimizers: Sequence[Optimizer], schedulers: Sequence[object]) -> None:
        if self._interval is None:
            return
        names = {id(parameter): name for name, parameter in self._module.named_parameters()}
        settings: dict[str, Any] = {}
        for number, optimizer in enumerate(optimizers):
            settings |= _settings_of(optimizer, f"optimizer {number}", names)
        for number, scheduler in enumerate(schedulers):
            public = {name: value for name, value in vars(scheduler).items() if not name.startswith("_")}
            settings[f"scheduler {number}"] = type(scheduler).__name__
            settings |= _plain_settings(public, f"scheduler {number}")
        check_same_settings(self._team, settings, "optimizers", f"The replicas would drift apart. {_IF_MEANT}")

    def after_step(self, step: int) -> None:
        before, self._last_step = self._last_step, step
        if self._interval and step // self._interval != before // self._interval:
            self._check_weights()

    def check(self) -> None:
        if self._interval is not None:
            self._check_weights()

    @contextlib.contextmanager
    def around_last_hooks(self) -> Iterator[None]:
        """The check comes after them, so that they can still save. Rank 0 alone may convert its model there."""
        if self._interval is None:
            yield
            return
        before = self._checksums()
        yield
        has_changed = self._team.exchange(_CHANGED, self._checksums() != before).values()
        if has_changed[0] and not any(has_changed[1:]):
            check_identical(self._team, before, _LOOK_FOR)
            if self._team.rank == 0:
                warnings.warn("on_train_end has changed the parameters on rank 0 alone.", stacklevel=2)
        else:
            self._check_weights()

    def _checksums(self) -> dict[str, int]:
        return checksums_of(Inventory(self._module).parameters)

    def _check_weights(self) -> None:
        check_identical(self._team, self._checksums(), _LOOK_FOR)


def _settings_of(optimizer: Optimizer, label: str, names: Mapping[int, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {label: type(optimizer).__name__}
    known = {"lr", *getattr(optimizer, "defaults", ())}
    for number, group in enumerate(optimizer.param_groups):
        options = {name: value for name, value in group.items() if name in known}
        settings |= _plain_settings(options, f"group {number} of {label}")
        settings |= {f"{names[id(one)]} in {label}": f"group {number}" for one in group["params"] if id(one) in names}
    return settings


def _plain_settings(values: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Without objects, which cannot be compared, and without a rank's own number."""
    plain = {
        name: value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        for name, value in values.items()
    }
    return {f"{name} of {label}": value for name, value in plain.items() if _is_plain(value) and "rank" not in name}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, Number | str)
