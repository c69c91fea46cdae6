"""Makes the values that callbacks and schedulers follow the same on all ranks."""

import contextlib
import re
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.run.patches import extended

_PLATEAU: Call[float] = Call("ReduceLROnPlateau.step", filler=Filler.LEFT_OUT, idle=Idle.MUST_CALL)
AnyScheduler: Any = object  # what a mixin is mixed into is known only at run time


def monitored_names(followers: Iterable[object]) -> set[str]:
    """The names under which the keys are logged that these have as `monitor`, or in their `filename`."""
    keys = []
    for follower in followers:
        monitor, filename = getattr(follower, "monitor", None), getattr(follower, "filename", None)
        keys += [key for key in (monitor if isinstance(monitor, list | tuple) else [monitor]) if isinstance(key, str)]
        keys += re.findall(r"\{(.*?)[:}]", filename) if isinstance(filename, str) else []
    keys += [key.split("/dataloader_idx_")[0] for key in keys]
    return {key.removesuffix(suffix) for key in keys for suffix in ("", "_epoch", "_step")}


def stepping_together(candidates: Iterable[object]) -> contextlib.ExitStack:
    """Under manual optimization, nothing tells which value a plateau scheduler will be given."""
    undo = contextlib.ExitStack()
    for scheduler in candidates:
        if isinstance(scheduler, ReduceLROnPlateau):
            undo.enter_context(extended(scheduler, _OnTheMean))
    return undo


class _OnTheMean(AnyScheduler):
    def __reduce_ex__(self, _: Any) -> tuple:
        """A module that holds its scheduler can still be pickled."""
        return object.__new__, (type(self).__bases__[-1],), vars(self)

    def step(self, metrics: Any, *args: Any, **kwargs: Any) -> None:
        values = find_team().exchange(_PLATEAU, float(metrics)).values()
        super().step(values[0] if len(set(values)) == 1 else fmean(values), *args, **kwargs)
